//! Whatever Redis holds decodes to nothing, or to an envelope that survives being stored again.
#![no_main]

use levee::model::Envelope;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // With a true checksum, or nothing would get past it.
    let stored = [bytes, &crc32fast::hash(bytes).to_be_bytes()].concat();
    if let Some(envelope) = Envelope::decode(&stored, 1 << 16) {
        envelope.header_map();
        levee::model::KeyParts::of(&envelope.key);
        assert_eq!(Envelope::decode(&envelope.encode(true), 1 << 16), Some(envelope));
    }
});
