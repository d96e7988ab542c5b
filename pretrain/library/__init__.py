"""The trainer's masking, data stream and model, for people with a training loop of their own."""
