"""Makes a teacher from a few labelled images, for classes that no other teacher has."""
