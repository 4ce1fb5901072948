mod formats;
mod interleavings;
mod model;
mod schedules;
