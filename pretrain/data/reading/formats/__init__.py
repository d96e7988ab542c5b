"""From one file to its records: decompress, decode, parse."""
