//! The part of TOML that a settings file can use, read one token at a time.
//!
//! The `toml_parser` crate splits the text and decodes strings and numbers. A whole document is never built,
//! since that takes 35 times the size of the file from every program that loads the library.

use toml_parser::decoder::ScalarKind;
use toml_parser::lexer::{Lexer, TokenKind};
use toml_parser::{ParseError, Raw, Source, Span};

use super::value::NO_MEMORY;

const MAX_DEPTH: u32 = 80;
const NOT_A_VALUE: &str = "expected a string, a whole number, true or false";

/// What is wrong, and at which byte of the text.
pub struct Mistake {
    pub at: usize,
    pub problem: String,
}

pub type Result<T> = std::result::Result<T, Mistake>;

pub struct Reader<'a> {
    text: &'a str,
    lexer: Lexer<'a>,
    /// The next token, which is never white space.
    kind: TokenKind,
    span: Span,
    /// The last bare word in lower case, and the last token decoded. Both are kept to save allocations.
    folded: String,
    decoded: String,
}

impl<'a> Reader<'a> {
    pub fn new(text: &'a str) -> Self {
        let (lexer, span) = (Source::new(text).lex(), Span::default());
        let mut reader =
            Self { text, lexer, kind: TokenKind::Eof, span, folded: String::new(), decoded: String::new() };
        reader.advance();
        reader
    }

    fn advance(&mut self) {
        if let Some(token) = self.lexer.find(|token| token.kind() != TokenKind::Whitespace) {
            self.kind = token.kind();
            self.span = token.span();
        }
    }

    /// The offset of the next token.
    pub fn at(&self) -> usize {
        self.span.start()
    }

    pub fn is_at(&self, kind: TokenKind) -> bool {
        self.kind == kind
    }

    pub fn mistake(&self, problem: &str) -> Mistake {
        Mistake { at: self.at(), problem: problem.into() }
    }

    /// Skips the next token if it is of this kind.
    pub fn take(&mut self, kind: TokenKind) -> bool {
        let is_there = self.is_at(kind);
        if is_there {
            self.advance();
        }
        is_there
    }

    pub fn expect(&mut self, kind: TokenKind) -> Result<()> {
        if self.take(kind) { Ok(()) } else { Err(self.mistake(&format!("expected {}", kind.description()))) }
    }

    /// Passes the next token to one of `toml_parser`'s decoders, and moves on. Bare words may be in any case.
    fn decode<T>(
        &mut self,
        decoder: impl FnOnce(Raw<'_>, &mut String, &mut Option<ParseError>) -> T,
    ) -> Result<T> {
        let mut token = &self.text[self.span.start()..self.span.end()];
        if self.kind == TokenKind::Atom {
            self.folded.clear();
            self.folded.try_reserve(token.len()).map_err(|_| self.mistake(NO_MEMORY))?;
            self.folded.push_str(token);
            self.folded.make_ascii_lowercase();
            token = &self.folded;
        }
        self.decoded.clear();
        if self.kind != TokenKind::Comment {
            self.decoded.try_reserve(token.len()).map_err(|_| self.mistake(NO_MEMORY))?;
        }
        let mut error = None;
        let result = decoder(
            Raw::new_unchecked(token, self.kind.encoding(), self.span),
            &mut self.decoded,
            &mut error,
        );
        if let Some(error) = error {
            return Err(self.mistake(&error.description().replace(char::is_control, " ")));
        }
        self.advance();
        Ok(result)
    }

    /// Skips comments and the ends of lines.
    pub fn skip_blank_lines(&mut self) -> Result<()> {
        loop {
            match self.kind {
                TokenKind::Comment => self.decode(|raw, _, error| raw.decode_comment(error))?,
                TokenKind::Newline => self.decode(|raw, _, error| raw.decode_newline(error))?,
                _ => return Ok(()),
            }
        }
    }

    /// Fails unless the line has nothing more on it than a comment.
    pub fn end_line(&mut self) -> Result<()> {
        match self.kind {
            TokenKind::Comment | TokenKind::Newline | TokenKind::Eof => self.skip_blank_lines(),
            _ => Err(self.mistake("expected the end of the line")),
        }
    }

    /// Reads a key into `key`, cut to a length that no real key has.
    pub fn key(&mut self, key: &mut String) -> Result<()> {
        if self.kind != TokenKind::Atom && self.kind.encoding().is_none() {
            return Err(self.mistake("expected a key"));
        }
        self.decode(|raw, decoded, error| raw.decode_key(decoded, error))?;
        key.clear();
        key.push_str(&self.decoded[..self.decoded.floor_char_boundary(80)]);
        Ok(())
    }

    /// Calls `item` for each item of an array or inline table that has been opened, up to and including `close`.
    pub fn items<E: From<Mistake>>(
        &mut self,
        close: TokenKind,
        mut item: impl FnMut(&mut Self) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        loop {
            self.skip_blank_lines()?;
            if self.take(close) {
                return Ok(());
            }
            item(self)?;
            self.skip_blank_lines()?;
            if !self.take(TokenKind::Comma) {
                return Ok(self.expect(close)?);
            }
        }
    }

    /// Reads a value into `text` in the form that an environment variable would have, with commas between an array's
    /// items.
    pub fn value(&mut self, text: &mut String) -> Result<()> {
        text.clear();
        self.append_value(text, 0)
    }

    fn append(&self, text: &mut String, more: &str) -> Result<()> {
        text.try_reserve(more.len()).map_err(|_| self.mistake(NO_MEMORY))?;
        text.push_str(more);
        Ok(())
    }

    fn append_value(&mut self, text: &mut String, depth: u32) -> Result<()> {
        if depth > MAX_DEPTH {
            return Err(self.mistake("arrays are nested too deeply"));
        }
        if self.take(TokenKind::LeftSquareBracket) {
            let mut separator = "";
            return self.items(TokenKind::RightSquareBracket, |reader| {
                reader.append(text, std::mem::replace(&mut separator, ","))?;
                reader.append_value(text, depth + 1)
            });
        }
        let at = self.at();
        let not_a_value = || Mistake { at, problem: NOT_A_VALUE.into() };
        if self.kind != TokenKind::Atom && self.kind.encoding().is_none() {
            return Err(not_a_value());
        }
        match self.decode(|raw, decoded, error| raw.decode_scalar(decoded, error))? {
            // A dot means a fraction, or an IP address without its quotes.
            _ if self.is_at(TokenKind::Dot) => Err(not_a_value()),
            ScalarKind::String => self.append(text, self.decoded.trim()),
            ScalarKind::Boolean(switch) => self.append(text, if switch { "true" } else { "false" }),
            ScalarKind::Integer(radix) => {
                let number = i128::from_str_radix(&self.decoded, radix.value()).map_err(|_| not_a_value())?;
                self.append(text, &number.to_string())
            }
            ScalarKind::DateTime | ScalarKind::Float => Err(not_a_value()),
        }
    }
}
