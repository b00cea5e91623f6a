//! Decimal numbers, read digit for digit and never by way of a float.

use ethnum::U256;

/// Such as `-12.50e3`.
#[derive(Clone, Copy)]
pub struct Number<'a> {
    pub is_negative: bool,
    whole: &'a str,
    fraction: &'a str,
    exponent: i64,
}

/// A number's magnitude times a power of ten.
pub struct Scaled {
    pub magnitude: U256,
    /// Whether only zeros were cut off.
    pub is_exact: bool,
}

impl<'a> Number<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
        let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let is_digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
        let exponent = i64::from(exponent.parse::<i32>().ok()?);
        (!whole.is_empty() && is_digits(whole) && is_digits(fraction)).then_some(Self {
            is_negative: text.starts_with('-'),
            whole,
            fraction,
            exponent,
        })
    }

    fn digits(self) -> impl DoubleEndedIterator<Item = u8> + 'a {
        self.whole
            .bytes()
            .chain(self.fraction.bytes())
            .map(|byte| byte - b'0')
    }

    /// With the point moved `places` to the right, and the fraction cut off. `None` beyond 256
    /// bits.
    pub fn scaled(self, places: u32) -> Option<Scaled> {
        let mut whole_digits = self.whole.len() as i64 + self.exponent + i64::from(places);
        let (mut magnitude, mut is_exact) = (U256::ZERO, true);
        for digit in self.digits() {
            if whole_digits > 0 {
                magnitude = magnitude
                    .checked_mul(U256::new(10))?
                    .checked_add(digit.into())?;
            } else {
                is_exact &= digit == 0;
            }
            whole_digits -= 1;
        }
        if whole_digits > 0 && magnitude != 0 {
            magnitude =
                magnitude.checked_mul(U256::new(10).checked_pow(whole_digits.try_into().ok()?)?)?;
        }
        Some(Scaled {
            magnitude,
            is_exact,
        })
    }

    /// Whether it is written as `007` is, which is a code and not the number seven.
    pub fn has_idle_zero(self) -> bool {
        self.whole.len() > 1 && self.whole.starts_with('0')
    }

    pub fn is_same_as(self, other: Self) -> bool {
        self.normal_form() == other.normal_form()
    }

    /// Its sign, its digits from the first to the last that is not zero, and where the point
    /// stands. `None` for zero.
    fn normal_form(self) -> Option<(bool, Vec<u8>, i64)> {
        let leading_zeros = self.digits().position(|digit| digit != 0)?;
        let trailing_zeros = self.digits().rev().position(|digit| digit != 0)?;
        let end = self.whole.len() + self.fraction.len() - trailing_zeros;
        let point = self.whole.len() as i64 + self.exponent - leading_zeros as i64;
        Some((
            self.is_negative,
            self.digits().take(end).skip(leading_zeros).collect(),
            point,
        ))
    }
}
