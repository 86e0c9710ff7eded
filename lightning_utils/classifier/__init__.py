"""A LightningModule for image classification."""

from lightning_utils.classifier.module import ImageClassifier as ImageClassifier
