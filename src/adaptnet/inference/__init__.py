"""A trained model: loading, predicting, evaluating and exporting."""
