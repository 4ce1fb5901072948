//! Who besides its owner may read a key file. Single users are named in its POSIX access list; see acl(5).

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::fs::{XattrFlags, getxattr, setxattr};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

// These are from <linux/posix_acl_xattr.h> and <linux/posix_acl.h>.
const ATTRIBUTE: &str = "system.posix_acl_access";
const VERSION: [u8; 4] = 2_u32.to_le_bytes();
const OWNER: u16 = 1;
const USER: u16 = 2;
const OWNING_GROUP: u16 = 4;
const GROUP: u16 = 8;
const MASK: u16 = 0x10;
const OTHERS: u16 = 0x20;
const READ: u16 = 4;
const WRITE: u16 = 2;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Entry {
    tag: U16,
    permissions: U16,
    id: U32,
}

pub struct Readers {
    pub users: BTreeSet<u32>,
    groups: BTreeSet<u32>,
    owning_group: u32,
    may_owning_group_read: bool,
}

pub fn id_of(user: &str) -> Result<u32> {
    let look_up = || {
        String::from_utf8(Command::new("id").args(["-u", "--", user]).output().ok()?.stdout)
            .ok()?
            .trim()
            .parse()
            .ok()
    };
    user.parse().ok().or_else(look_up).with_context(|| format!("there is no user {user:?}"))
}

impl Readers {
    pub fn of(path: &Path) -> Result<Self> {
        let (file, mut bytes) = (path.metadata()?, vec![0; 64 << 10]);
        let len = getxattr(path, ATTRIBUTE, &mut bytes[..]).unwrap_or(0);
        let entries = bytes.get(VERSION.len()..len).and_then(|list| <[Entry]>::ref_from_bytes(list).ok());
        // The mode's bits for the group are the mask of an access list, if there is one.
        let is_unmasked = file.mode() & 0o040 != 0;
        let readers = |tag| -> BTreeSet<_> {
            let is_reader =
                |entry: &&Entry| is_unmasked && entry.tag == tag && entry.permissions.get() & READ != 0;
            entries.unwrap_or_default().iter().filter(is_reader).map(|entry| entry.id.get()).collect()
        };
        Ok(Self {
            users: readers(USER),
            groups: readers(GROUP),
            owning_group: file.gid(),
            may_owning_group_read: if entries.is_some() {
                !readers(OWNING_GROUP).is_empty()
            } else {
                is_unmasked
            },
        })
    }

    pub fn apply(&self, path: &Path) -> Result<()> {
        let entry = |tag: u16, permissions: u16, id: u32| Entry {
            tag: tag.into(),
            permissions: permissions.into(),
            id: id.into(),
        };
        let mut entries = vec![entry(OWNER, READ | WRITE, u32::MAX)];
        entries.extend(self.users.iter().map(|id| entry(USER, READ, *id)));
        entries.push(entry(OWNING_GROUP, if self.may_owning_group_read { READ } else { 0 }, u32::MAX));
        entries.extend(self.groups.iter().map(|id| entry(GROUP, READ, *id)));
        entries.extend((entries.len() > 2).then(|| entry(MASK, READ, u32::MAX)));
        entries.push(entry(OTHERS, 0, u32::MAX));
        std::os::unix::fs::chown(path, None, Some(self.owning_group))
            .and_then(|()| {
                Ok(setxattr(path, ATTRIBUTE, &[&VERSION, entries.as_bytes()].concat(), XattrFlags::empty())?)
            })
            .with_context(|| format!("cannot change who may read {path:?}"))
    }
}
