//! tflatch's `gcs` backend.
