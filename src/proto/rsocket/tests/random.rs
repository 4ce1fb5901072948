//! Seeded schedules and noise.

use fastrand::Rng;

use super::*;

fn random_pair(rng: &mut Rng) -> Pair {
    let mode = if rng.u8(..3) == 0 { Mode::Message } else { Mode::Immediate };
    let endian = |big: bool| if big { Endian::Big } else { Endian::Little };
    let first = rng.bool();
    // Message words are never swapped, so iWARP ends must agree on byte order.
    let second = if mode == Mode::Message { first } else { rng.bool() };
    let mut config = |big| Config {
        mode,
        endian: endian(big),
        send_depth: rng.choice([4, 16, 128]).unwrap(),
        credits: rng.choice([16, 17, 384]).unwrap(),
        send_buffer: 1 << rng.u32(13..20),
        receive_buffer: rng.usize(1..1 << 20),
        iomap_size: rng.u16(..2),
    };
    Pair::with(config(first), config(second), |hello| hello)
}

#[test]
fn every_byte_arrives_under_any_schedule() {
    schedules::every_byte_arrives_under_any_schedule(random_pair);
}

#[test]
fn a_cut_link_never_looks_like_the_end_of_the_stream() {
    schedules::a_cut_link_never_looks_like_the_end_of_the_stream(random_pair);
}

#[test]
fn appending_changes_nothing_but_the_bytes() {
    let mut appended = 0;
    for seed in 0..100 {
        let rng = &mut Rng::with_seed(seed);
        let (mut pair, mut sent, mut got) = (random_pair(rng), Vec::new(), Vec::new());
        for _ in 0..2000 {
            let mut data = vec![0; rng.usize(..300)];
            rng.fill(&mut data);
            let was_writable = pair.a.stream.is_writable();
            if pair.a.stream.try_append(&data, 20_000) {
                assert!(pair.a.stream.is_writable() == was_writable && pair.a.stream.unposted() < 20_000);
                appended += 1;
            } else {
                data.truncate(pair.a.write_all_that_fits(&data));
            }
            sent.extend(data);
            match rng.u8(..60) {
                0 => pair.settle(),
                1 => _ = pair.a.transmit(true),
                2 => got.extend(pair.b.read(rng.usize(..30_000))),
                _ => {}
            }
        }
        pair.settle();
        got.extend(pair.b.read(usize::MAX));
        assert!(got == sent, "seed {seed}");
    }
    assert!(appended > 50_000, "{appended}");
}

/// One step of an end that posts after every change, as a real connection does. With `tries_short_paths` it counts each
/// write, arrival and read that took its short path. Returns what it has read.
fn step(
    rng: &mut Rng,
    end: &mut End,
    other: &mut End,
    tries_short_paths: bool,
    taken: &mut [u32; 3],
) -> Vec<u8> {
    let mut bytes = vec![0; rng.usize(..300) << rng.choice([0, 0, 0, 0, 7]).unwrap()];
    let mut needs_transmit = true;
    match rng.u8(..10) {
        0..2 => {
            rng.fill(&mut bytes);
            if tries_short_paths && let Some(post) = end.stream.try_write_message(&bytes, 0) {
                let operation = Operation::WriteWithImmediate(post.word);
                end.post(Post {
                    operation,
                    source: post.source,
                    target: post.target,
                    signalled: post.signalled,
                });
                taken[0] += 1;
                needs_transmit = false;
            } else {
                end.write_all_that_fits(&bytes);
            }
            bytes.clear();
        }
        2..5 => {
            end.deliver(other);
            return Vec::new();
        }
        5..8 => {
            if tries_short_paths && end.reap_immediate(Stream::try_handle_data) {
                taken[1] += 1;
                needs_transmit = end.stream.has_posts_after_receiving();
            } else {
                end.reap(1);
            }
            bytes.clear();
        }
        _ => {
            if tries_short_paths && let Some(len) = end.stream.try_read(&mut bytes) {
                bytes.truncate(len);
                taken[2] += 1;
                needs_transmit = end.stream.has_posts_after_receiving();
            } else {
                bytes = end.read(bytes.len());
            }
        }
    }
    if needs_transmit {
        end.transmit(true);
    }
    bytes
}

#[test]
fn the_short_paths_post_and_read_just_what_the_general_ones_do() {
    let mut taken = [0; 3];
    for seed in 0..60 {
        let [short, general] = [true, false].map(|tries_short_paths| {
            let rng = &mut Rng::with_seed(seed);
            let Pair { mut a, mut b, .. } = random_pair(rng);
            a.transmit(true);
            b.transmit(true);
            let history = (0..10_000).map(|_| {
                let (end, other) = if rng.bool() { (&mut a, &mut b) } else { (&mut b, &mut a) };
                let read = step(rng, end, other, tries_short_paths, &mut taken);
                (read, end.log.len(), end.posted_receives(), end.stream.is_writable(), end.stream.window())
            });
            (history.collect::<Vec<_>>(), a.log, b.log)
        });
        assert!(short == general, "seed {seed}");
    }
    assert!(taken.iter().all(|count| *count > 10_000), "{taken:?}");
}

#[test]
fn inline_messages_pass_the_ring_by() {
    let rng = &mut Rng::with_seed(1);
    let (mut pair, mut sent, mut got, mut uncopied) = (Pair::new(), Vec::new(), Vec::new(), 0);
    for _ in 0..5000 {
        let mut data = vec![0; rng.usize(1..=128)];
        rng.fill(&mut data);
        // This block stands for the work request's own copy.
        let mut inline = pair.a.host.allocate(data.len(), Access::Local).unwrap();
        inline.write(0, &data);
        if let Some(post) = pair.a.stream.try_write_message(&data, 64) {
            let source = if data.len() <= 64 { inline.local() } else { post.source };
            let operation = Operation::WriteWithImmediate(post.word);
            pair.a.post(Post { operation, source, target: post.target, signalled: post.signalled });
            uncopied += u32::from(post.source.addr == 0);
        } else {
            assert_eq!(pair.a.write_all_that_fits(&data), data.len());
        }
        sent.extend(data);
        pair.settle();
        got.extend(pair.b.read(usize::MAX));
    }
    assert!(got == sent && uncopied > 2000, "{uncopied}");
}

#[test]
fn the_message_count_wraps() {
    let mut pair = Pair::with(CONFIG, Config { credits: 17, ..CONFIG }, |hello| hello);
    for round in 0..140_000_u32 {
        assert_eq!(pair.a.stream.write(&[round as u8]), 1);
        pair.settle();
        assert_eq!(pair.b.read(2), [round as u8]);
    }
}

#[test]
fn random_words_and_table_contents_stay_inside_our_buffers() {
    for seed in 0..2000 {
        let rng = &mut Rng::with_seed(seed);
        let mut end = Pair::new().a;
        let table = end.stream.hello().table.slice(0, 192);
        for _ in 0..50 {
            rng.fill(end.host.borrow_mut().bytes(table, true));
            let word = rng.choice([0, 0, 0, 4, 4, 6, 2]).unwrap() << 29 | rng.u32(..) >> rng.u32(15..32);
            end.inject(word, rng.u32(..2));
            end.read(rng.usize(..9000));
            end.stream.write(&[0; 500]);
            end.transmit(true);
            assert!(end.stream.unread() <= CONFIG.receive_buffer);
        }
    }
}
