//! A group of known keys, in layers: the shared ones, and a pipeline's own above them.

use super::field::{Field, is_word};
use super::yaml::Value;
use super::{Error, Tls, keys, units};

type Keys = &'static [&'static str];

/// Where a key belongs, for one that is found at the wrong indentation.
const HOMES: &[(&str, Keys)] = &[
    ("at the top level, not indented", keys::TOP),
    ("under spool", keys::SPOOL),
    ("under metrics", keys::METRICS),
    ("under nats", keys::NATS),
    ("under clickhouse", keys::CLICKHOUSE),
    ("under clickhouse.sink_batch", keys::BATCH),
    ("under decode", keys::DECODE),
    ("under fleet", keys::FLEET),
    ("under tls", keys::CLICKHOUSE_TLS),
    ("under nats.tls", &["handshake_first"]),
];

#[derive(Clone)]
pub struct Section<'a> {
    key: String,
    /// The one that wins comes first.
    layers: Vec<Field<'a>>,
}

impl<'a> Section<'a> {
    pub fn open(field: Field<'a>, known: Keys) -> Result<Self, Error> {
        check_keys(&field, known)?;
        Ok(Self {
            key: field.key.clone(),
            layers: vec![field],
        })
    }

    pub fn over(mut self, shared: &Self) -> Self {
        self.layers.extend_from_slice(&shared.layers);
        self
    }

    pub fn section(&self, name: &str, known: Keys) -> Result<Self, Error> {
        let layers: Vec<_> = self.every(name).collect();
        layers
            .iter()
            .try_for_each(|layer| check_keys(layer, known))?;
        Ok(Self {
            key: self.key_of(name),
            layers,
        })
    }

    /// The key in each layer that has it, the winner first.
    pub fn every(&self, name: &str) -> impl DoubleEndedIterator<Item = Field<'a>> {
        self.layers
            .iter()
            .filter_map(move |layer| layer.child(name))
    }

    /// A key without a value is unset, so a pipeline can take back what it would inherit.
    pub fn get(&self, name: &str) -> Option<Field<'a>> {
        self.every(name).next().filter(|field| !field.is_empty())
    }

    pub fn parse<T>(
        &self,
        name: &str,
        read: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<Option<T>, Error> {
        self.get(name).map(|field| field.parse(read)).transpose()
    }

    pub fn error(&self, message: String) -> Error {
        match self.layers.first() {
            Some(layer) => layer.error(message),
            None => Error::new(message).for_key(&self.key),
        }
    }

    pub fn missing(&self, name: &str, fix: &str) -> Error {
        let error = Error::new(format!("is missing; {fix}")).for_key(&self.key_of(name));
        match self.every(name).next().as_ref().or(self.layers.first()) {
            Some(nearest) => error.on_line(nearest.node.line),
            None => error,
        }
    }

    /// The one that is set of several ways to log in. Any of a pipeline's own hides all the shared
    /// ones.
    pub fn credential(&self, names: Keys) -> Result<Option<(&'static str, Field<'a>)>, Error> {
        for layer in &self.layers {
            let (empty, set): (Vec<_>, Vec<_>) = names
                .iter()
                .filter_map(|name| Some((*name, layer.child(name)?)))
                .partition(|(_, field)| field.is_empty());
            match (set.as_slice(), empty.first()) {
                ([], None) => {}
                ([], Some((_, field))) => {
                    if matches!(field.node.value, Value::Blank) {
                        field.notice(
                            "has no value, so none is sent; one that begins with # needs quotes",
                        );
                    }
                    return Ok(None);
                }
                ([only], _) => return Ok(Some(only.clone())),
                ([(first, _), (_, second), ..], _) => {
                    return Err(
                        second.error(format!("cannot be used together with {first}; keep one"))
                    );
                }
            }
        }
        Ok(None)
    }

    /// `tls` is a group of files, or a plain true or false.
    pub fn tls(&self, known: Keys) -> Result<Option<Tls>, Error> {
        let Some(winner) = self.get("tls") else {
            return Ok(None);
        };
        if winner.is_text() && !winner.parse(units::boolean)? {
            return Ok(None);
        }
        let layers: Vec<_> = self.every("tls").filter(|layer| !layer.is_text()).collect();
        layers
            .iter()
            .try_for_each(|layer| check_keys(layer, known))?;
        let tls = Self {
            key: self.key_of("tls"),
            layers,
        };
        let path = |name| tls.get(name).map(|field| field.path()).transpose();
        let identity = match (path("cert_file")?, path("key_file")?) {
            (Some(cert), Some(key)) => Some((cert, key)),
            (None, None) => None,
            (Some(_), None) => {
                return Err(tls.missing("key_file", "cert_file needs its private key"));
            }
            (None, Some(_)) => {
                return Err(tls.missing("cert_file", "key_file needs its certificate"));
            }
        };
        let handshake_first = tls
            .parse("handshake_first", units::boolean)?
            .unwrap_or(false);
        Ok(Some(Tls {
            ca_file: path("ca_file")?,
            identity,
            handshake_first,
        }))
    }

    fn key_of(&self, name: &str) -> String {
        if self.key.is_empty() {
            name.to_owned()
        } else {
            format!("{}.{name}", self.key)
        }
    }
}

fn check_keys(group: &Field, known: Keys) -> Result<(), Error> {
    let Some((name, field)) = group
        .entries()?
        .into_iter()
        .find(|(name, _)| !known.contains(name))
    else {
        return Ok(());
    };
    let all = known.join(", ");
    let homes: Vec<_> = HOMES
        .iter()
        .filter(|(_, keys)| keys.contains(&name))
        .map(|(home, _)| *home)
        .collect();
    let lowercase: String = name.to_lowercase().chars().take(64).collect();
    let distance = |key: &str| strsim::damerau_levenshtein(key, &lowercase);
    let typo = known
        .iter()
        .min_by_key(|key| distance(key))
        .filter(|key| distance(key) <= 1 + key.len() / 6);
    let likeness = |key: &str| strsim::sorensen_dice(key, &lowercase);
    let nearest = known
        .iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
        .unwrap_or(&"");
    Err(match typo {
        Some(key) => field.error(format!("unknown key; did you mean {key}?")),
        // `table` under clickhouse is its sink_table, and not the fleet's table.
        None if !homes.is_empty() && !nearest.ends_with(name) => {
            field.error(format!("unknown key here; it belongs {}. The keys here are: {all}", homes.join(" or ")))
        }
        // In `{password: ab,cd}` and `{password:abcd}`, what YAML takes for a key is a secret.
        None if field.is_empty() || !is_word(&name.replace(['-', '.'], "_")) => field
            .error(format!("unknown key; put a space after each colon, and quote a value that holds a comma. The keys here are: {all}"))
            .for_key(&group.key),
        None => field.error(format!("unknown key; the nearest is {nearest}. The keys here are: {all}")),
    })
}
