//! Exact bytes, so that a mistake made alike at both ends cannot hide.

use super::super::wire::{HelloError, Message};
use super::*;

const STOCK: [u8; 40] = [
    1, 2, 1, 0x80, 0, 0, 0, 0, 0x11, 0x12, 0x13, 0x14, 0x15, 0x16, 0x17, 0x18, 0x21, 0x22, 0x23, 0x24, 0, 0,
    0, 2, 0x31, 0x32, 0x33, 0x34, 0x35, 0x36, 0x37, 0x38, 0x41, 0x42, 0x43, 0x44, 0, 1, 0, 0,
];

#[test]
fn a_stock_hello_is_read_and_written() {
    let hello = Hello {
        iomap_size: 0,
        endian: Endian::Little,
        credits: 384,
        extension: 0,
        table: Region { addr: 0x1112_1314_1516_1718, key: 0x2122_2324, len: 2 },
        first: Region { addr: 0x3132_3334_3536_3738, key: 0x4142_4344, len: 65536 },
    };
    assert_eq!(Hello::parse(&[&STOCK[..], &[0; 156]].concat()), Ok(hello));
    assert_eq!(hello.to_bytes(), STOCK);
    let ours = Hello { endian: Endian::Big, extension: 1, ..hello };
    assert_eq!(ours.to_bytes()[..8], [1, 0x83, 1, 0x80, b'r', b'k', 1, 0]);
    assert_eq!(Hello::parse(&ours.to_bytes()), Ok(ours));
}

#[test]
fn bad_hellos_are_refused() {
    let with = |at: usize, bytes: &[u8]| {
        let mut hello = STOCK;
        hello[at..at + bytes.len()].copy_from_slice(bytes);
        Hello::parse(&hello)
    };
    assert_eq!(Hello::parse(&STOCK[..39]), Err(HelloError::TooShort));
    assert_eq!(with(0, &[2]), Err(HelloError::Version));
    assert_eq!(with(23, &[1]), Err(HelloError::BadRegion));
    assert_eq!(with(8, &[0xFF; 8]), Err(HelloError::BadRegion));
    assert_eq!(with(24, &[0xFF; 8]), Err(HelloError::BadRegion));
    assert_eq!(with(1, &[0x82, 1, 0x80, b'x', b'y', 9]).unwrap().extension, 0);
}

#[test]
fn entries_are_in_the_owners_byte_order() {
    let region = Region { addr: 0x0102_0304_0506_0708, key: 0x090A_0B0C, len: 0x0D0E_0F10 };
    let big = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16];
    let little = [8, 7, 6, 5, 4, 3, 2, 1, 12, 11, 10, 9, 16, 15, 14, 13];
    for (endian, bytes) in [(Endian::Big, big), (Endian::Little, little)] {
        assert_eq!(region.to_entry(endian), bytes);
        assert_eq!(Region::from_entry(bytes, endian), region);
    }
}

#[test]
fn message_words() {
    for (word, message) in [
        (0x0001_0000, Message::Data(65536)),
        (0x8000_0180, Message::Credit(384)),
        (0xC000_0000, Message::Iomap),
        (0xE000_0000, Message::Disconnect),
        (0xE000_0002, Message::Shutdown),
        (0xE000_0003, Message::Reset),
        (0x4000_0000, Message::Ignored),
    ] {
        assert_eq!((Message::parse(word), message.to_word()), (Some(message), word));
    }
    assert_eq!(Message::parse(0x8001_0005), Some(Message::Credit(5)));
    assert_eq!(Message::parse(0xE000_0001), Some(Message::Ignored));
    assert_eq!([0x2000_0001, 0x6000_0001, 0xA000_0001].map(Message::parse), [None; 3]);
}
