"""The steps of nnU-Net's sampling and augmentation. `nnunet_augmentation` and the nnU-Net adapter are made of them."""
