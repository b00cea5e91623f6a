//! The fields of a protobuf message, one at a time and with no schema. Nothing is allocated, so a
//! message can be measured before it is decoded.

#[derive(Debug, Clone, Copy)]
pub enum Wire<'a> {
    Varint(u64),
    Fixed32(u32),
    Fixed64(u64),
    Bytes(&'a [u8]),
}

/// The bytes are cut short, or are no protobuf.
#[derive(Debug, Clone, Copy)]
pub struct Malformed;

/// Each field with its number. It must not be read past an error.
pub fn fields(mut rest: &[u8]) -> impl Iterator<Item = Result<(u64, Wire<'_>), Malformed>> {
    std::iter::from_fn(move || (!rest.is_empty()).then(|| field(&mut rest).ok_or(Malformed)))
}

fn field<'a>(rest: &mut &'a [u8]) -> Option<(u64, Wire<'a>)> {
    let key = varint(rest)?;
    let value = match key & 7 {
        0 => Wire::Varint(varint(rest)?),
        1 => Wire::Fixed64(u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?)),
        2 => {
            let bytes = usize::try_from(varint(rest)?).ok()?;
            Wire::Bytes(rest.split_off(..bytes)?)
        }
        5 => Wire::Fixed32(u32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?)),
        _ => return None,
    };
    (key >> 3 > 0).then_some((key >> 3, value))
}

pub fn varint(rest: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *rest.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}
