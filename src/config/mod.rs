//! The settings, which a process reads once. docs/settings.md lists them.
//!
//! Each source overrides the ones before it: the files of rdma-core's rsocket (called "stock" here), the system's
//! file, the user's file, and the environment.

mod current;
mod fields;
mod file;
mod filter;
mod key;
mod load;
mod origin;
mod rule;
mod settings;
mod stock;
mod subnet;
mod syntax;
#[cfg(test)]
mod tests;
mod text;
mod transport;
mod value;

pub(crate) use current::{read_site_key, settings, site_key};
pub use fields::{
    CONFIG_VARIABLE, KEEP_VARIABLE, KEY_VARIABLE, STRICT_VARIABLE, TRANSPORT_VARIABLE, TRUST_VARIABLE,
    UPGRADE_VARIABLE,
};
pub use key::Key;
pub use origin::{BadSetting, Origin};
pub use rule::{PathPolicy, Rule};
pub(crate) use settings::Sizes;
pub use settings::{SYSTEM_KEY, Settings};
pub use subnet::Subnet;
pub use text::read_text;
pub use transport::Transport;

/// Gives arbitrary bytes to the parser of every variable, of each kind of file and of socket addresses.
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub fn fuzz(bytes: &[u8]) {
    let (text, mut settings) = (String::from_utf8_lossy(bytes), Settings::DEFAULT);
    let path = std::path::Path::new("/f");
    let check = |result: Result<(), BadSetting>| {
        assert!(!result.is_err_and(|mistake| mistake.0.contains(['\n', '\x1b'])));
    };
    for (field, value) in fields::FIELDS.iter().zip(text.split('\0')) {
        check(field.apply(&mut settings, value, Origin::Variable(field.variable)));
    }
    check(file::parse(&mut settings, &text, path, None));
    let _ = stock::parse_filters(&mut settings, &text, path);
    let _ = (settings.for_program(&text), Key::parse(&text), crate::sys::sockaddr::parse(bytes));
}
