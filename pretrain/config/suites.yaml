# The suites that `compare --suite` knows by name. Each has the form of a suite's own file.

# GLUE (Wang et al., 2019), on the development sets. WNLI is left out, as in BERT's paper.
glue:
  tasks:
    - name: CoLA
      task: classification
      dataset: nyu-mll/glue
      dataset_config: cola
      metric: matthews
    - name: SST-2
      task: classification
      dataset: nyu-mll/glue
      dataset_config: sst2
      metric: accuracy
    - name: MRPC
      task: classification
      dataset: nyu-mll/glue
      dataset_config: mrpc
      metric: [binary_f1, accuracy]
    - name: STS-B
      task: regression
      dataset: nyu-mll/glue
      dataset_config: stsb
      metric: spearman
    - name: QQP
      task: classification
      dataset: nyu-mll/glue
      dataset_config: qqp
      max_bad_records: 10  # pairs with an empty question
      metric: [binary_f1, accuracy]
    - name: MNLI
      task: classification
      dataset: nyu-mll/glue
      dataset_config: mnli
      metric: accuracy
      # This configuration has no split called validation, so held-out training rows choose the epoch and the rate.
      validation_fraction: 0.01
      test_sets:
        m: {dataset_config: mnli_matched}
        mm: {dataset_config: mnli_mismatched}
    - name: QNLI
      task: classification
      dataset: nyu-mll/glue
      dataset_config: qnli
      text_column: question
      text_pair_column: sentence
      metric: accuracy
    - name: RTE
      task: classification
      dataset: nyu-mll/glue
      dataset_config: rte
      metric: accuracy
