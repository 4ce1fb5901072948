//! Finds symbols in the loaded libraries without calling the dynamic loader.
//!
//! `dlsym` cannot serve a hook. It takes the lock that `dlopen` holds while constructors run, it frees the text of a
//! pending `dlerror`, and it may call `malloc`. Calling it from our constructor would not suffice, because other
//! libraries' constructors run first. This module reads the ELF hash tables itself instead, which is safe at any time
//! after relocation, and in a signal handler too.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::iter::successors;
use std::ptr::with_exposed_provenance;

use libc::Elf64_Sym;

const DT_HASH: i64 = 4;
const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_SONAME: i64 = 14;
const DT_GNU_HASH: i64 = 0x6fff_fef5;
const DT_VERSYM: i64 = 0x6fff_fff0;
const DT_VERDEF: i64 = 0x6fff_fffc;
const STT_GNU_IFUNC: u8 = 10;
/// This bit of a version index marks a definition that only a reference to that very version can reach.
const HIDDEN: u16 = 0x8000;
/// Lower version indexes mean that the symbol has no version.
const FIRST_VERSION: u16 = 2;

/// The public part of `struct link_map`, from <link.h>.
#[repr(C)]
struct LinkMap {
    base: usize,
    path: *const c_char,
    dynamic: *const DynamicEntry,
    next: *const LinkMap,
}

/// The start of `struct r_debug`, from <link.h>.
#[repr(C)]
struct LoaderState {
    version: c_int,
    first: *const LinkMap,
}

/// `Elf64_Dyn`, from <elf.h>.
#[repr(C)]
struct DynamicEntry {
    tag: i64,
    value: usize,
}

/// `Elf64_Verdef`, from <elf.h>. Both offsets count from this entry.
#[repr(C)]
struct VersionEntry {
    format: u16,
    flags: u16,
    index: u16,
    name_count: u16,
    hash: u32,
    name_offset: u32,
    next_offset: u32,
}

unsafe extern "C" {
    static _r_debug: LoaderState;
    /// The linker puts this at the start of the file that holds this code.
    static __ehdr_start: u8;
}

/// The symbol tables of a program or library, which stays loaded for as long as this value is used.
#[derive(Clone, Copy, Default)]
pub struct Object {
    base: usize,
    // Each table is an address, or 0 if the object has none.
    strings: usize,
    symbols: usize,
    gnu_hash: usize,
    old_hash: usize,
    version_indexes: usize,
    versions: usize,
    soname_offset: usize,
}

/// # Safety
/// `table` must be the address of an array of `T` that has this element.
unsafe fn element<T: Copy>(table: usize, index: usize) -> T {
    // SAFETY: the caller's contract.
    unsafe { with_exposed_provenance::<T>(table).add(index).read() }
}

/// Measures a C string without `strlen`, which a sanitizer replaces, and which fails while that is looking up symbols.
///
/// # Safety
/// `text` must be a C string that outlives the result.
pub unsafe fn c_string<'a>(text: *const c_char) -> &'a CStr {
    // SAFETY: the caller's contract. The reads are volatile so that the compiler does not call `strlen`.
    unsafe {
        let len = (0..).take_while(|at| text.add(*at).read_volatile() != 0).count();
        CStr::from_bytes_with_nul_unchecked(std::slice::from_raw_parts(text.cast(), len + 1))
    }
}

impl Object {
    /// # Safety
    /// `dynamic` must be null, or the dynamic section of an object that is loaded at `base`.
    unsafe fn new(base: usize, mut dynamic: *const DynamicEntry) -> Self {
        let mut object = Self { base, ..Self::default() };
        // SAFETY: the section ends with an entry whose tag is 0.
        while let Some(entry) = unsafe { dynamic.as_ref() }.filter(|entry| entry.tag != 0) {
            // The loader has added the base to some entries, and only if the section is writable.
            let address = if entry.value < base { base.wrapping_add(entry.value) } else { entry.value };
            match entry.tag {
                DT_STRTAB => object.strings = address,
                DT_SYMTAB => object.symbols = address,
                DT_GNU_HASH => object.gnu_hash = address,
                DT_HASH => object.old_hash = address,
                DT_VERSYM => object.version_indexes = address,
                DT_VERDEF => object.versions = address,
                DT_SONAME => object.soname_offset = entry.value,
                _ => {}
            }
            dynamic = dynamic.wrapping_add(1);
        }
        object
    }

    /// Compares by hand, because `strcmp` may belong to a sanitizer that is still starting up.
    fn has_string_at(&self, offset: usize, text: &[u8]) -> bool {
        // SAFETY: the offset comes from the object's own tables, and the comparison stops at the string's NUL.
        let is_same = |(at, byte): (usize, &u8)| unsafe { element::<u8>(self.strings, offset + at) } == *byte;
        self.strings != 0 && text.iter().chain(&[0]).enumerate().all(is_same)
    }

    /// Whether this is the library that programs know as `soname`.
    pub fn is_named(&self, soname: &str) -> bool {
        self.has_string_at(self.soname_offset, soname.as_bytes())
    }

    fn is_libc(&self) -> bool {
        self.is_named("libc.so.6")
    }

    fn is_ours(&self) -> bool {
        self.base == (&raw const __ehdr_start).addr()
    }

    /// The indexes of the symbols that the hash table files together with `name`.
    fn candidates(&self, name: &[u8]) -> impl Iterator<Item = usize> {
        let (gnu, old) = (self.gnu_hash, self.old_hash);
        // SAFETY: every index below comes from the table's own header, buckets or chains.
        let word = |table, index| unsafe { element::<u32>(table, index) } as usize;
        let mut first = 0;
        let mut chains = 0;
        if gnu != 0 && word(gnu, 0) != 0 {
            let hash =
                name.iter().fold(5381u32, |hash, byte| hash.wrapping_mul(33).wrapping_add((*byte).into()));
            let (bucket_count, first_hashed, buckets) = (word(gnu, 0), word(gnu, 1), 4 + 2 * word(gnu, 2));
            first = word(gnu, buckets + hash as usize % bucket_count);
            chains = (buckets + bucket_count).wrapping_sub(first_hashed);
        } else if gnu == 0 && old != 0 && word(old, 0) != 0 {
            let hash = name.iter().fold(0u32, |hash, byte| {
                let sum = (hash << 4).wrapping_add((*byte).into());
                (sum ^ (sum >> 24 & 0xf0)) & 0x0fff_ffff
            });
            first = word(old, 2 + hash as usize % word(old, 0));
            chains = 2 + word(old, 0);
        }
        successors(Some(first).filter(|index| *index != 0), move |index| {
            let link = word(if gnu != 0 { gnu } else { old }, chains.wrapping_add(*index));
            // A GNU chain is a run of symbols whose last has the low bit set. The older kind is a linked list.
            if gnu != 0 { (link & 1 == 0).then_some(index + 1) } else { (link != 0).then_some(link) }
        })
    }

    fn is_version(&self, index: u16, version: &[u8]) -> bool {
        // SAFETY: the entries form a list, and each one's name record starts with an offset into the strings.
        unsafe {
            let mut next = with_exposed_provenance::<VersionEntry>(self.versions);
            while let Some(entry) = next.as_ref() {
                if entry.index == index {
                    let name = next.byte_add(entry.name_offset as usize).cast::<u32>().read();
                    return self.has_string_at(name as usize, version);
                }
                next = if entry.next_offset == 0 { break } else { next.byte_add(entry.next_offset as usize) };
            }
        }
        false
    }

    /// A definition without a version stands for every version, as it does for the loader.
    fn definition(&self, symbol: &[u8]) -> Option<Elf64_Sym> {
        let mut parts = symbol.split(|byte| *byte == b'@').filter(|part| !part.is_empty());
        let (name, version) = (parts.next()?, parts.next());
        self.candidates(name).find_map(|index| {
            // SAFETY: the hash table gave the index, and both arrays have an element for each symbol.
            let (entry, marks) = unsafe {
                let marks = if self.version_indexes == 0 { 0 } else { element(self.version_indexes, index) };
                (element::<Elf64_Sym>(self.symbols, index), marks)
            };
            let has_version = || match version {
                Some(version) if marks & !HIDDEN >= FIRST_VERSION => {
                    self.is_version(marks & !HIDDEN, version)
                }
                _ => marks & HIDDEN == 0,
            };
            let is_defined = entry.st_shndx != 0;
            (is_defined && self.has_string_at(entry.st_name as usize, name) && has_version()).then_some(entry)
        })
    }

    /// Whether the object exports `symbol`. As everywhere here, that is `name@VERSION`, or `name` for the default.
    pub fn defines(&self, symbol: &[u8]) -> bool {
        self.definition(symbol).is_some()
    }

    /// Where the object has `symbol`.
    pub fn address_of(&self, symbol: &[u8]) -> Option<usize> {
        let entry = self.definition(symbol)?;
        let address = self.base.wrapping_add(entry.st_value as usize);
        if entry.st_info & 0xf != STT_GNU_IFUNC {
            return Some(address);
        }
        // SAFETY: such a symbol is a function that picks the implementation, given the hardware's capabilities.
        Some(unsafe {
            let pick = std::mem::transmute::<*const (), extern "C" fn(u64) -> usize>(
                with_exposed_provenance(address),
            );
            pick(libc::getauxval(libc::AT_HWCAP))
        })
    }
}

/// The objects in the loader's search order, as far as the C library. Those are loaded before the program starts
/// and never unloaded, so the list can be read without a lock. Every interposer is among them.
fn up_to_libc() -> impl Iterator<Item = (Object, *const c_char)> {
    // SAFETY: the loader fills in the list before any library's code runs, and later changes only its tail.
    unsafe {
        let read =
            |map: *const LinkMap| (!map.is_null()).then(|| (Object::new((*map).base, (*map).dynamic), map));
        successors(
            read(_r_debug.first),
            move |(object, map)| if object.is_libc() { None } else { read((**map).next) },
        )
        .map(|(object, map)| (object, (*map).path))
    }
}

fn objects() -> impl Iterator<Item = Object> {
    up_to_libc().map(|(object, _)| object)
}

/// The C library's own definition, whatever interposes on it.
pub fn in_libc(symbol: &[u8]) -> Option<usize> {
    let libc = objects().find(Object::is_libc)?;
    libc.address_of(symbol).or_else(|| if libc.defines(b"dlopen") { None } else { in_companions(symbol) })
}

/// Before glibc 2.34, parts of the C library are files of their own, which may follow it in the search order.
fn in_companions(symbol: &[u8]) -> Option<usize> {
    let found = Cell::new(None);
    any_object(|object| {
        let is_companion =
            ["libpthread.so.0", "libdl.so.2", "librt.so.1"].iter().any(|name| object.is_named(name));
        found.set(is_companion.then(|| object.address_of(symbol)).flatten());
        found.get().is_some()
    });
    found.get()
}

/// The definition that callers would reach without this library: another interposer's, or the C library's.
pub fn next(symbol: &[u8]) -> Option<usize> {
    let mut later = objects().skip_while(|object| !object.is_ours()).skip(1);
    later.find_map(|object| object.address_of(symbol)).or_else(|| in_libc(symbol))
}

/// A definition in the interposer that exports `marker`, unless that is this very library.
pub fn in_other_interposer(marker: &[u8], symbol: &[u8]) -> Option<usize> {
    objects().find(|object| object.defines(marker)).filter(|object| !object.is_ours())?.address_of(symbol)
}

/// The file name under which this library was preloaded or linked. It is empty if the library was loaded later.
pub fn library_name() -> &'static [u8] {
    let path = up_to_libc().find(|(object, path)| object.is_ours() && !path.is_null());
    // SAFETY: the loader keeps the C string for as long as this library is loaded.
    let path = path.map_or(&[][..], |(_, path)| unsafe { CStr::from_ptr(path) }.to_bytes());
    path.rsplit(|byte| *byte == b'/').next().unwrap_or(path)
}

/// Whether the program or an interposer exports `symbol`.
pub fn is_interposed(symbol: &[u8]) -> bool {
    objects().any(|object| object.defines(symbol))
}

/// Whether any loaded object, plug-ins included, passes `test`. The lock that this takes is not the one that
/// `dlopen` holds while constructors run.
pub fn any_object(test: impl Fn(&Object) -> bool) -> bool {
    any_file(|object, _| test(object))
}

/// As [`any_object`], for a test that also needs the path by which the object was loaded.
pub fn any_file<F: Fn(&Object, &CStr) -> bool>(test: F) -> bool {
    unsafe extern "C" fn visit<F: Fn(&Object, &CStr) -> bool>(
        info: *mut libc::dl_phdr_info,
        _size: usize,
        test: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader describes an object that stays loaded during the call, and `test` is the one below.
        unsafe {
            let (base, mut headers) = ((*info).dlpi_addr as usize, (0..(*info).dlpi_phnum.into()));
            let Some(index) =
                headers.find(|index| (*(*info).dlpi_phdr.add(*index)).p_type == libc::PT_DYNAMIC)
            else {
                return 0;
            };
            let dynamic = base.wrapping_add((*(*info).dlpi_phdr.add(index)).p_vaddr as usize);
            let path = c_string((*info).dlpi_name);
            (*test.cast::<F>())(&Object::new(base, with_exposed_provenance(dynamic)), path).into()
        }
    }
    // SAFETY: the callback gets the closure that it expects.
    unsafe { libc::dl_iterate_phdr(Some(visit::<F>), (&raw const test).cast_mut().cast()) != 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loader_agrees() {
        // `strlen` is chosen at run time, and `quick_exit` has two versions.
        for name in [c"read", c"strlen", c"posix_spawn", c"quick_exit", c"no_such_function"] {
            // SAFETY: the name is a C string.
            let expected = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }.addr();
            assert_eq!(next(name.to_bytes()).unwrap_or(0), expected, "{name:?}");
            assert_eq!(any_object(|object| object.defines(name.to_bytes())), expected != 0, "{name:?}");
        }
    }

    #[test]
    fn versions_are_told_apart() {
        let [default, new, unknown] = ["quick_exit", "quick_exit@GLIBC_2.24", "quick_exit@GLIBC_9"]
            .map(|name| in_libc(name.as_bytes()));
        assert!(default.is_some() && default == new && unknown.is_none());
        let old =
            if cfg!(target_arch = "x86_64") { "quick_exit@GLIBC_2.10" } else { "quick_exit@GLIBC_2.17" };
        assert!(in_libc(old.as_bytes()).is_some_and(|old| Some(old) != new));
    }
}
