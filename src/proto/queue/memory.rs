//! The stream's view of registered memory.

/// A span of registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Region {
    pub addr: u64,
    pub key: u32,
    pub len: u32,
}

impl Region {
    pub fn slice(self, offset: usize, len: usize) -> Self {
        Self { addr: self.addr + offset as u64, key: self.key, len: len as u32 }
    }

    pub fn wraps(self) -> bool {
        self.addr.checked_add(self.len.into()).is_none()
    }

    pub fn offset_of(self, addr: u64) -> Option<usize> {
        addr.checked_sub(self.addr).filter(|offset| *offset < self.len.into()).map(|offset| offset as usize)
    }
}

/// Who can reach a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Only this process and its device.
    Local,
    /// The peer can write it, at any time. Whatever we read from it is copied out once and then checked.
    RemoteWrite,
    /// The peer can read it, at any time.
    RemoteRead,
    RemoteReadWrite,
}

/// A buffer that the device can reach.
pub trait Block {
    /// The whole block, with the key that local work requests use.
    fn local(&self) -> Region;
    /// The key that the peer uses.
    fn remote_key(&self) -> u32;
    fn read(&self, offset: usize, into: &mut [u8]);
    fn write(&mut self, offset: usize, from: &[u8]);

    fn size(&self) -> usize {
        self.local().len as usize
    }

    /// The whole block, as the peer is told of it.
    fn remote(&self) -> Region {
        Region { key: self.remote_key(), ..self.local() }
    }
}

/// A source of blocks. Dropping a block gives it back.
pub trait Memory {
    type Block: Block;

    /// A zeroed block without which the connection cannot exist.
    fn allocate(&mut self, size: usize, access: Access) -> Option<Self::Block>;
    /// A zeroed block that only makes the connection faster, and may be refused sooner.
    fn allocate_extra(&mut self, size: usize, access: Access) -> Option<Self::Block>;
}
