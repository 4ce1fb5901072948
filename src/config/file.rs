//! Reads the settings and rules of a TOML file in version 1 of the format.

use std::io::ErrorKind;
use std::path::Path;

use toml_parser::lexer::TokenKind::{
    Eof, Equals, LeftCurlyBracket, LeftSquareBracket, RightCurlyBracket, RightSquareBracket,
};

use super::syntax::{Mistake, Reader};
use super::value::{MAX_ENTRIES, NO_MEMORY};
use super::{BadSetting, Origin, Rule, Settings, fields, read_text};

const VERSION: &str = "1";
/// The longest path that Linux accepts. No value but a list of subnets may be longer.
const MAX_NAME: usize = 4096;

/// Reads one file into `settings`. The errors in `absent` mean that there is no such file, and are ignored.
pub fn read(
    settings: &mut Settings,
    path: &Path,
    home: Option<&Path>,
    absent: &[ErrorKind],
) -> Result<(), BadSetting> {
    match read_text(path) {
        Ok(text) => parse(settings, &text, path, home).map(|()| settings.files.push(path.into())),
        Err(error) if absent.contains(&error.kind()) => Ok(()),
        Err(error) => Err(BadSetting::in_file(path, error)),
    }
}

enum Failure {
    Syntax(Mistake),
    Meaning(BadSetting),
}

impl From<Mistake> for Failure {
    fn from(mistake: Mistake) -> Self {
        Self::Syntax(mistake)
    }
}

struct File<'a> {
    settings: &'a mut Settings,
    text: &'a str,
    path: &'a Path,
    home: Option<&'a Path>,
    /// The last offset whose line was asked for, and the number of that line.
    counted: (usize, usize),
    /// The key and value that were read last.
    key: String,
    value: String,
    /// The keys of the current table so far, each followed by a NUL.
    keys: String,
    rules: usize,
    /// Between the braces of an inline table, a pair may be spread over lines.
    is_in_braces: bool,
}

impl File<'_> {
    fn origin(&mut self, at: usize) -> Origin {
        let (from, line) = if self.counted.0 <= at { self.counted } else { (0, 1) };
        self.counted =
            (at, line + self.text.as_bytes()[from..at].iter().filter(|byte| **byte == b'\n').count());
        Origin::File(self.path.into(), self.counted.1)
    }

    fn bad_pair(&mut self, at: usize, problem: &str) -> BadSetting {
        BadSetting::new(&self.origin(at), &self.key, &self.value, problem)
    }

    fn bad_rule(&mut self, at: usize, problem: &str) -> Failure {
        Failure::Meaning(BadSetting::new(&self.origin(at), "rule", "", problem))
    }

    /// Reads a key and its equals sign.
    fn read_key(&mut self, reader: &mut Reader<'_>) -> Result<(), Mistake> {
        let at = reader.at();
        reader.key(&mut self.key)?;
        if self.keys.split_terminator('\0').any(|key| key == self.key) {
            return Err(Mistake { at, problem: "duplicate key".into() });
        }
        // The list stays short: only a table with unknown keys could exceed this, and such a table is refused anyway.
        if self.keys.len() < MAX_NAME {
            self.keys.extend([&self.key, "\0"]);
        }
        if self.is_in_braces {
            reader.skip_blank_lines()?;
        }
        reader.expect(Equals)?;
        if self.is_in_braces { reader.skip_blank_lines() } else { Ok(()) }
    }

    /// Reads the pairs above the first table.
    fn read_settings(&mut self, reader: &mut Reader<'_>) -> Result<(), Failure> {
        // A file of a later version may have unknown keys above its `version` line. The first mistake is held back,
        // so that the error names the version instead.
        let mut first_mistake = None;
        while !reader.is_at(Eof) && !reader.is_at(LeftSquareBracket) {
            let at = reader.at();
            self.read_key(reader)?;
            if self.key == "rule" {
                let keys = std::mem::take(&mut self.keys);
                self.read_inline_rules(reader, at)?;
                self.keys = keys;
            } else {
                reader.value(&mut self.value)?;
                if self.key == "version" && self.value != VERSION {
                    return Err(Failure::Meaning(self.bad_pair(at, "this release reads version 1")));
                } else if self.key != "version" && first_mistake.is_none() {
                    first_mistake = self.apply_setting(at).err();
                }
            }
            reader.end_line()?;
        }
        first_mistake.map_or(Ok(()), |mistake| Err(Failure::Meaning(mistake)))
    }

    fn apply_setting(&mut self, at: usize) -> Result<(), BadSetting> {
        let Some(field) = fields::named(&self.key) else { return Err(self.bad_pair(at, "no such setting")) };
        if !["trust", "rdma_subnets"].contains(&&*self.key) && self.value.len() > MAX_NAME {
            return Err(self.bad_pair(at, "longer than 4096 bytes"));
        }
        if self.key == "key_file" && !self.value.is_empty() {
            let in_home = self.home.zip(self.value.strip_prefix("~/")).map(|(home, rest)| home.join(rest));
            let path = in_home.unwrap_or_else(|| self.path.with_file_name(&self.value));
            self.value = path.to_string_lossy().into_owned();
        }
        let origin = self.origin(at);
        field.apply(self.settings, &self.value, origin)
    }

    /// Reads the array in `rule = [{ ... }, { ... }]`.
    fn read_inline_rules(&mut self, reader: &mut Reader<'_>, at: usize) -> Result<(), Failure> {
        if !reader.take(LeftSquareBracket) {
            return Err(self.bad_rule(at, "expected [[rule]]"));
        }
        reader.items(RightSquareBracket, |reader| {
            let (at, mut rule) = (reader.at(), self.begin_rule());
            if !reader.take(LeftCurlyBracket) {
                return Err(self.bad_rule(at, "expected [[rule]]"));
            }
            self.is_in_braces = true;
            reader.items(RightCurlyBracket, |reader| self.read_rule_pair(reader, &mut rule))?;
            self.is_in_braces = false;
            self.add_rule(rule, at)
        })
    }

    /// Reads `[[rule]]` and the pairs below it.
    fn read_table(&mut self, reader: &mut Reader<'_>) -> Result<(), Failure> {
        let (at, mut rule) = (reader.at(), self.begin_rule());
        reader.expect(LeftSquareBracket)?;
        let is_array = reader.take(LeftSquareBracket);
        reader.key(&mut self.key)?;
        if !is_array || self.key != "rule" {
            self.value.clear();
            return Err(Failure::Meaning(self.bad_pair(at, "expected [[rule]]")));
        }
        reader.expect(RightSquareBracket)?;
        reader.expect(RightSquareBracket)?;
        reader.end_line()?;
        while !reader.is_at(Eof) && !reader.is_at(LeftSquareBracket) {
            self.read_rule_pair(reader, &mut rule)?;
            reader.end_line()?;
        }
        self.add_rule(rule, at)
    }

    fn begin_rule(&mut self) -> Rule {
        self.keys.clear();
        Rule::new(Origin::Default)
    }

    fn read_rule_pair(&mut self, reader: &mut Reader<'_>, rule: &mut Rule) -> Result<(), Failure> {
        let at = reader.at();
        self.read_key(reader)?;
        reader.value(&mut self.value)?;
        let outcome = if self.value.len() > MAX_NAME {
            Err("longer than 4096 bytes")
        } else {
            rule.set(&self.key, &self.value)
        };
        outcome.map_err(|problem| Failure::Meaning(self.bad_pair(at, problem)))
    }

    fn add_rule(&mut self, mut rule: Rule, at: usize) -> Result<(), Failure> {
        rule.check().map_err(|problem| self.bad_rule(at, problem))?;
        self.rules += 1;
        if self.rules > MAX_ENTRIES {
            return Err(self.bad_rule(at, "more than 250000 rules"));
        }
        match &self.settings.program {
            Some(program) if rule.is_for(program) => rule.program = None,
            Some(_) => return Ok(()),
            None => rule.origin = self.origin(at),
        }
        // This reserves room for this rule, and for the four that stock's filters may add later.
        self.settings.rules.try_reserve(5).map_err(|_| self.bad_rule(at, NO_MEMORY))?;
        self.settings.rules.push(rule);
        Ok(())
    }

    fn read_all(&mut self) -> Result<(), Failure> {
        let (mut reader, earlier_rules) = (Reader::new(self.text), self.settings.rules.len());
        reader.skip_blank_lines()?;
        self.read_settings(&mut reader)?;
        if !reader.is_at(Eof) && self.keys.split('\0').any(|key| key == "rule") {
            return Err(reader.mistake("duplicate key").into());
        }
        while !reader.is_at(Eof) {
            self.read_table(&mut reader)?;
        }
        // This file's rules come before those of the files that it overrides.
        self.settings.rules.rotate_left(earlier_rules);
        Ok(())
    }
}

pub fn parse(
    settings: &mut Settings,
    text: &str,
    path: &Path,
    home: Option<&Path>,
) -> Result<(), BadSetting> {
    let (key, value, keys) = Default::default();
    let mut file =
        File { settings, text, path, home, counted: (0, 1), key, value, keys, rules: 0, is_in_braces: false };
    file.read_all().map_err(|failure| match failure {
        Failure::Meaning(mistake) => mistake,
        Failure::Syntax(Mistake { at, problem }) => {
            let line = text[text[..at].rfind('\n').map_or(0, |end| end + 1)..].lines().next().unwrap_or("");
            let words: String = line.trim().chars().take(80).collect();
            BadSetting(format!("{}: {words:?}: {problem}", file.origin(at)))
        }
    })
}
