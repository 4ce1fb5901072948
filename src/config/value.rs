//! What the parsers of settings and of rules share.

/// A value, or what is wrong with its text.
pub type Parsed<T> = Result<T, &'static str>;

/// The most rules in one file, subnets in one list, and lines in stock's preload_config.
pub const MAX_ENTRIES: usize = 250_000;
pub const NO_MEMORY: &str = "out of memory";

pub fn switch(text: &str) -> Parsed<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("expected true or false"),
    }
}

/// One port, or a range of them.
pub fn ports(text: &str) -> Parsed<std::ops::RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let ports = first.trim().parse().ok().zip(last.trim().parse().ok()).map(|(first, last)| first..=last);
    ports.filter(|ports| !ports.is_empty()).ok_or("expected a port, or a range such as \"7000-7010\"")
}
