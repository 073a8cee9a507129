"""Ray's rules, as pure functions of the stored `RayState`. `nodectl.ray` carries them out."""
