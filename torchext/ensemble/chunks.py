def choose(*a):
    return None
