# The run beside this file was stopped at step 2 by the version that set format 1. Never write it again.
output_dir: run
model: {source: model.yaml}
data: {files: book.txt, seq_len: 16, batch_size: 2}
train: {steps: 4}
optimizer: {learning_rate: 0.05}
watch: {tensorboard: false}
