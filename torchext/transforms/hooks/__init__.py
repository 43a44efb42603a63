"""Our hooks into the parts of torch that are not operators. Each is inert outside a transform."""
