"""A LightningModule for image classification, and the way from a file back to one."""

from lightning_utils.classifier.loading import load_model as load_model
from lightning_utils.classifier.module import ImageClassifier as ImageClassifier
