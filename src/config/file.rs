//! The TOML file, version 1.

use std::fs::OpenOptions;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{BadSetting, Origin, Rule, Settings, fields};

const VERSION: &str = "1";
const MAX_FILE: u64 = 16 << 20;

/// A file that a person wrote: UTF-8, or UTF-16 with its byte order mark. It never blocks.
pub fn read_text(path: &Path) -> io::Result<String> {
    // Merely opening a device can do things.
    if !std::fs::metadata(path)?.is_file() && path != Path::new("/dev/null") {
        return Err(io::Error::other("not a regular file"));
    }
    let (file, mut bytes) =
        (OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)?, Vec::new());
    if file.take(MAX_FILE + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE {
        return Err(io::Error::other("larger than 16 MiB"));
    }
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().map(|pair| unit(*pair)).collect::<Vec<_>>())
    };
    Ok(match &bytes[..] {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    })
}

/// `absent` lists the errors that mean that there is no such file to read.
pub fn read(
    all: &mut Settings,
    path: &Path,
    home: Option<&Path>,
    absent: &[ErrorKind],
) -> Result<(), BadSetting> {
    match read_text(path) {
        Ok(text) => parse(all, &text, path, home).map(|()| all.files.push(path.into())),
        Err(error) if absent.contains(&error.kind()) => Ok(()),
        Err(error) => Err(BadSetting(format!("{}: {error}", path.to_string_lossy().escape_debug()))),
    }
}

/// TOML minds the case of keys and of `true`. No byte moves, so that spans hold for the original.
fn fold_case(text: &str) -> String {
    let (mut quote, mut is_escaped) = (None, false);
    let fold = |letter: char| {
        let was_escaped = std::mem::take(&mut is_escaped);
        match (quote, letter) {
            (None, '"' | '\'' | '#') => quote = Some(letter),
            (None, _) => return letter.to_ascii_lowercase(),
            (Some(_), '\n') => quote = None,
            (Some('"'), '\\') => is_escaped = !was_escaped,
            (Some(open @ ('"' | '\'')), _) if open == letter && !was_escaped => quote = None,
            _ => {}
        }
        letter
    };
    text.chars().map(fold).collect()
}

/// A value as its variable would hold it.
fn text_of(value: &DeValue<'_>) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.trim().into()),
        DeValue::Integer(number) => {
            Some(i128::from_str_radix(number.as_str(), number.radix()).ok()?.to_string())
        }
        DeValue::Boolean(switch) => Some(switch.to_string()),
        DeValue::Array(items) => {
            Some(items.iter().map(|item| text_of(item.get_ref())).collect::<Option<Vec<_>>>()?.join(","))
        }
        _ => None,
    }
}

struct File<'a> {
    path: &'a Path,
    /// Where each line but the last ends.
    line_ends: Vec<usize>,
}

impl File<'_> {
    fn line(&self, offset: usize) -> usize {
        self.line_ends.partition_point(|end| *end < offset)
    }

    fn origin<T>(&self, item: &Spanned<T>) -> Origin {
        Origin::File(self.path.into(), self.line(item.span().start) + 1)
    }

    fn text(&self, key: &str, value: &Spanned<DeValue<'_>>) -> Result<String, BadSetting> {
        let wrong = || {
            BadSetting::new(&self.origin(value), key, "", "expected a string, a whole number, true or false")
        };
        text_of(value.get_ref()).ok_or_else(wrong)
    }

    fn rules(&self, value: &Spanned<DeValue<'_>>) -> Result<Vec<Rule>, BadSetting> {
        let wrong = |problem| BadSetting::new(&self.origin(value), "rule", "", problem);
        let rule = |item: &Spanned<DeValue<'_>>| {
            let mut rule = Rule::new(self.origin(item));
            for (key, value) in item.get_ref().as_table().ok_or_else(|| wrong("expected [[rule]]"))? {
                let text = self.text(key.get_ref(), value)?;
                rule.set(key.get_ref(), &text)
                    .map_err(|problem| BadSetting::new(&self.origin(key), key.get_ref(), &text, problem))?;
            }
            rule.check().map_err(|problem| BadSetting::new(&rule.origin, "rule", "", problem)).map(|()| rule)
        };
        value.get_ref().as_array().ok_or_else(|| wrong("expected [[rule]]"))?.iter().map(rule).collect()
    }
}

pub fn parse(all: &mut Settings, text: &str, path: &Path, home: Option<&Path>) -> Result<(), BadSetting> {
    let (file, folded) =
        (File { path, line_ends: text.match_indices('\n').map(|(at, _)| at).collect() }, fold_case(text));
    let table = DeTable::parse(&folded).map_err(|error| {
        let line = file.line(error.span().map_or(0, |span| span.start));
        let words: String = text.lines().nth(line).unwrap_or("").trim().chars().take(80).collect();
        let problem = error.message().replace(char::is_control, " ");
        BadSetting(format!("{}: {words:?}: {problem}", Origin::File(path.into(), line + 1)))
    })?;
    let mut entries: Vec<_> = table.get_ref().iter().collect();
    // A later version's keys are not worth a complaint of their own.
    entries.sort_by_key(|(key, _)| (key.get_ref() != "version", key.span().start));
    for (key, value) in entries {
        let (origin, key) = (file.origin(key), key.get_ref().as_ref());
        if key == "rule" {
            all.rules.splice(..0, file.rules(value)?);
            continue;
        }
        let mut text = file.text(key, value)?;
        if key == "key_file" && !text.is_empty() {
            let in_home = home.zip(text.strip_prefix("~/")).map(|(home, rest)| home.join(rest));
            text = in_home.unwrap_or_else(|| path.with_file_name(&text)).to_string_lossy().into_owned();
        }
        match (key, fields::named(key)) {
            ("version", _) if text == VERSION => {}
            ("version", _) => {
                return Err(BadSetting::new(&origin, key, &text, "this release reads version 1"));
            }
            (_, Some(field)) => all.set(field, &text, origin)?,
            (_, None) => return Err(BadSetting::new(&origin, key, &text, "no such setting")),
        }
    }
    Ok(())
}
