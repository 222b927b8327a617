# For small grey images, such as Fashion-MNIST's, in minutes on a laptop.
extends: vit
model: {layers: 4, width: 64, heads: 4, image_size: 28, patch_size: 7, channels: 1}
data: {augment: []}
train: {batch: 128, epochs: 2}
