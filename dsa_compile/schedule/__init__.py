"""The passes that decide the launch plan, from what each kernel declares."""
