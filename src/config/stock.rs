//! Reads the files and variables of rdma-core's rsocket. Like rsocket, it skips any value that makes no sense.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::Path;

use super::filter::Filter;
use super::value::MAX_ENTRIES;
use super::{BadSetting, Origin, Settings, fields, read_text};
use crate::sys::files;

/// Each file, and the key of the setting that it holds.
const FILES: [(&str, &str); 7] = [
    ("mem_default", "receive_buffer"),
    ("wmem_default", "send_buffer"),
    ("sqsize_default", "send_queue"),
    ("rqsize_default", "receive_queue"),
    ("inline_default", "inline"),
    ("iomap_size", "iomap_size"),
    ("polling_time", "spin_us"),
];
const VARIABLES: [(&str, &str); 4] = [
    ("RS_SQ_SIZE", "send_queue"),
    ("RS_RQ_SIZE", "receive_queue"),
    ("RS_INLINE", "inline"),
    ("RDMAV_FORK_SAFE", "fork_scheme"),
];

fn set(settings: &mut Settings, key: &str, value: &str, origin: Origin) {
    if let Some(field) = fields::named(key) {
        let _ = field.apply(settings, value, origin);
    }
}

pub fn read_files(settings: &mut Settings, folder: &Path) -> Result<(), BadSetting> {
    if !files::status(folder).is_ok_and(|file| file.st_mode & libc::S_IFMT == libc::S_IFDIR) {
        return Ok(());
    }
    for (path, key) in FILES.map(|(name, key)| (folder.join(name), key)) {
        let text = read_text(&path).unwrap_or_default();
        set(settings, key, text.split_whitespace().next().unwrap_or(""), Origin::File(path, 1));
    }
    settings.files.push(folder.into());
    let path = folder.join("preload_config");
    match read_text(&path) {
        Ok(text) => parse_filters(settings, &text, &path),
        // Ignoring the file would move programs to RDMA that it leaves on TCP.
        Err(error) if matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::FileTooLarge) => {
            Err(BadSetting::in_file(&path, error))
        }
        Err(_) => Ok(()),
    }
}

pub fn read_variables(settings: &mut Settings, variable: impl Fn(&str) -> Option<OsString>) {
    for (name, key) in VARIABLES {
        let number = variable(name).and_then(|value| value.to_str()?.trim().parse::<i64>().ok());
        if let Some(number) = number.filter(|number| *number != 0) {
            // Any number but zero turns the fork scheme on.
            let number = if key == "fork_scheme" { 1 } else { number };
            set(settings, key, &number.to_string(), Origin::Variable(name));
        }
    }
}

pub fn parse_filters(settings: &mut Settings, text: &str, path: &Path) -> Result<(), BadSetting> {
    let filters = text.lines().zip(1..).filter_map(|(line, number)| Filter::parse(line, path, number));
    for (count, filter) in filters.enumerate() {
        if count == MAX_ENTRIES {
            return Err(BadSetting::in_file(path, "more than 250000 lines"));
        }
        // When reading for one program, only these lines can affect it: the file's first, which shows that there are
        // filters, and the first matching line of each kind.
        let matters = |program: &String| {
            filter.is_for(program) && !settings.filters.iter().skip(1).any(|kept| kept.is_same_kind(&filter))
        };
        if count == 0 || settings.program.as_ref().is_none_or(matters) {
            settings.filters.push(filter);
        }
    }
    Ok(())
}
