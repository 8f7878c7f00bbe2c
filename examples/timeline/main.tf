# No backend block, so the state is local. With a backend block the commands are the same.

variable "gate" {
  description = "A file to read while planning. The demo makes it a pipe, to decide when a run ends."
  type        = string
}

resource "terraform_data" "greeting" {
  input = "hello${file(var.gate)}"
}
