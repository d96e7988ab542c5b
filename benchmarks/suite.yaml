# Tasks of each kind, sized so that one seed of a model with 6 layers of width 256 takes half an hour on one slow core.
#
#     pretrain compare MODEL --suite benchmarks/suite.yaml --data_dir DIR --with_random_init
#
# docs/evaluating.md says where the data comes from. Without --data_dir, it lies in data/ beside this file.
data_dir: data
tasks:
  - name: TREC
    task: classification
    dataset: trec/train.csv
    validation_dataset: trec/test.csv
    metric: accuracy
    epochs: 3
  - name: SNLI
    task: classification
    dataset: snli/train.jsonl
    validation_dataset: snli/dev.jsonl
    metric: accuracy
    max_training_rows: 12000
  - name: STS-B
    task: regression
    dataset: stsb/train.csv
    validation_dataset: stsb/dev.csv
    metric: spearman
    epochs: 2
  - name: GoEmotions
    task: multilabel
    dataset: goemotions/train.jsonl
    validation_dataset: goemotions/dev.jsonl
    metric: micro_f1
    max_training_rows: 14000
  - name: NCBI-disease
    task: tagging
    dataset: ncbi-disease/train.conll
    validation_dataset: ncbi-disease/dev.conll
    metric: f1
    epochs: 1
  - name: BLiMP
    task: minimal_pairs
    dataset: ./blimp
