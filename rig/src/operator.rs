//! The chain of signed claims behind a NATS creds file: an operator, an account and its users.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use nkeys::KeyPair;
use serde_json::{Value, json};

pub struct Operator {
    key: KeyPair,
    account: KeyPair,
}

impl Operator {
    pub fn generate() -> Operator {
        Operator {
            key: KeyPair::new_operator(),
            account: KeyPair::new_account(),
        }
    }

    /// Lines for the config of a server that trusts this operator.
    pub fn server_config(&self) -> String {
        let system = KeyPair::new_account();
        let limits = json!({"subs": -1, "data": -1, "payload": -1, "conn": -1});
        let mut with_jetstream = limits.clone();
        for limit in ["mem_storage", "disk_storage", "streams", "consumer"] {
            with_jetstream[limit] = json!(-1);
        }
        let account = |key: &KeyPair, limits| {
            format!(
                "{}: {:?}",
                key.public_key(),
                sign(&self.key, key, json!({"type": "account", "limits": limits}))
            )
        };
        format!(
            "operator: {:?}\nsystem_account: {}\nresolver: MEMORY\nresolver_preload {{\n{}\n{}\n}}",
            sign(&self.key, &self.key, json!({"type": "operator"})),
            system.public_key(),
            account(&system, limits),
            account(&self.account, with_jetstream),
        )
    }

    /// The creds file of a new user.
    pub fn creds(&self) -> String {
        let user = KeyPair::new_user();
        let jwt = sign(
            &self.account,
            &user,
            json!({"type": "user", "subs": -1, "data": -1, "payload": -1}),
        );
        let seed = user.seed().expect("a new key has its seed");
        format!(
            "-----BEGIN NATS USER JWT-----\n{jwt}\n------END NATS USER JWT------\n\n\
             -----BEGIN USER NKEY SEED-----\n{seed}\n------END USER NKEY SEED------\n"
        )
    }
}

fn sign(issuer: &KeyPair, subject: &KeyPair, mut nats: Value) -> String {
    nats["version"] = json!(2);
    let header = json!({"typ": "JWT", "alg": "ed25519-nkey"});
    let claims =
        json!({"iss": issuer.public_key(), "sub": subject.public_key(), "iat": 1, "nats": nats});
    let signed = [header, claims]
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    let signature = issuer.sign(signed.as_bytes()).expect("a new key can sign");
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
}
