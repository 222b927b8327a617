# For small grey images, such as Fashion-MNIST's, in minutes on a laptop.
extends: swin
model: {layers: 4, width: 32, heads: 2, image_size: 32, patch_window: 4, channels: 1}
data: {augment: []}
train: {batch: 128, epochs: 2}
