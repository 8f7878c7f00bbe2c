//! tflatch's `azurerm` backend.
