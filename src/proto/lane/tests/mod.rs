mod formats;
mod interleavings;
mod model;
