"""From a registry entry to the dispatcher, autograd and Inductor."""
