//! What the lanes between two processes share: one piece of memory, which begins with a wake bitmap and a few words
//! about the memory itself. The rest is an arena of chunks, which hold the lanes' headers and blocks.

pub mod arena;
pub mod directory;
pub mod offer;
pub mod wake_bitmap;
