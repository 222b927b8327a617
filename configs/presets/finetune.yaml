# Tune `model.pretrained` on chats, labelled text or images, or pairs. The records decide what is learned.
data: {seq_len: 512}
train: {batch: 8, epochs: 3}
optim: {weight_decay: 0}
eval: {every: 100}
