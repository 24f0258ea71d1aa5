"""What a network's outputs mean to a person: classes with their labels, boxes and masks. Private."""
