//! Connects a target and its valid samples to bolero.

use std::{
    env,
    fmt::Debug,
    fs,
    panic::RefUnwindSafe,
    path::Path,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use bolero::{TypeGenerator, produce};

const CASES: usize = 2_000;

/// Separators, edge values and control characters, which random bytes would seldom spell.
#[rustfmt::skip]
const TOKENS: &[&str] = &[
    "", " ", ",", ", ", ".", ":", "::", "/", "-", "–", "=", "!=", "!", "(", ")", " in ", "\"", "[", "{", "*", "&", "\\",
    "\n", "\0", "\x1b[2J", "\u{202e}", "é", "💥", "+", "0", "-1", "/0", "/31", "/33", "/128", "255", "256", "ffff",
    "4294967295", "18446744073709551616", "0.0.0.0", "255.255.255.255", "::ffff:", "ffff:ffff:ffff:ffff", "////////",
];

/// A few changes to a valid sample. Wholly random input would almost never get past a parser's first check.
#[derive(Debug, TypeGenerator)]
pub struct Edits(#[generator(produce::<Vec<(u16, ByteEdit)>>().with().len(1usize..=2))] Vec<(u16, ByteEdit)>);

#[derive(Debug, TypeGenerator)]
enum ByteEdit {
    FlipBit(u8),
    Overwrite(u8),
    Insert { token: u8 },
    Remove { length: u8 },
    Repeat { length: u8, times: u8 },
    Truncate,
}

impl Edits {
    pub fn apply(&self, sample: impl AsRef<[u8]>) -> Vec<u8> {
        let mut bytes = sample.as_ref().to_vec();
        for (position, edit) in &self.0 {
            let (start, size) = (usize::from(*position) % (bytes.len() + 1), bytes.len());
            let span = |length: u8| start..size.min(start + 1 + usize::from(length % 16));
            match *edit {
                ByteEdit::FlipBit(bit) => bytes[span(0)].iter_mut().for_each(|byte| *byte ^= 1 << (bit % 8)),
                ByteEdit::Overwrite(byte) => bytes[span(0)].fill(byte),
                ByteEdit::Insert { token } => _ = bytes.splice(start..start, pick(token, TOKENS).bytes()),
                ByteEdit::Remove { length } => _ = bytes.drain(span(length)),
                ByteEdit::Repeat { length, times } => {
                    let copies = bytes[span(length)].repeat(times.into());
                    bytes.splice(start..start, copies);
                }
                ByteEdit::Truncate => bytes.truncate(start),
            }
        }
        bytes
    }
}

/// Fuzzes `target`, which returns whether it accepted its input. Some inputs must be accepted, and some refused.
///
/// Call it once in a test: under libFuzzer it does not return.
pub fn run(samples: &[impl AsRef<[u8]>], target: impl Fn(&[u8]) -> bool + RefUnwindSafe) {
    run_slow(1, samples, target);
}

/// Like `run`, for a target that takes `cost` times as long as most. `cargo test` gives it fewer cases.
pub fn run_slow(cost: usize, samples: &[impl AsRef<[u8]>], target: impl Fn(&[u8]) -> bool + RefUnwindSafe) {
    let samples = Vec::from_iter(samples.iter().map(AsRef::as_ref));
    if let Some(corpus) = env::var_os("FUZZ_CORPUS") {
        for (number, sample) in samples.iter().enumerate() {
            fs::write(Path::new(&corpus).join(format!("sample-{number}")), sample).expect("a writable corpus");
        }
        bolero::check!().for_each(|input: &[u8]| _ = target(input));
    } else {
        samples.iter().for_each(|sample| _ = target(sample));
        let (accepted, refused) = (AtomicUsize::new(0), AtomicUsize::new(0));
        bolero::check!().with_iterations(CASES / cost).with_type().for_each(|(sample, edits): &(u8, Edits)| {
            if target(&edits.apply(pick(*sample, &samples))) { &accepted } else { &refused }.fetch_add(1, Relaxed);
        });
        let (accepted, refused) = (accepted.into_inner(), refused.into_inner());
        assert!(accepted > 0 && refused > 0, "{accepted} inputs were accepted, and {refused} refused");
    }
}

/// Short input must not become a large value, as a range would if it were spelled out.
#[track_caller]
pub fn assert_in_proportion(input: impl AsRef<[u8]>, output: &impl Debug) {
    let (read, made) = (input.as_ref().len(), format!("{output:?}").len());
    assert!(made <= 2_048 + 64 * read, "{read} bytes became {made}");
}

pub fn pick<T: Copy>(choice: u8, items: &[T]) -> T {
    items[usize::from(choice) % items.len()]
}
