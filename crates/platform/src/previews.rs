//! The signed names of preview URLs. One fits in a label of DNS.

use std::path::Path;

use anyhow::{Result, ensure};
use data_encoding::{BASE32_DNSSEC, HEXLOWER};
use firesteel_proto::random;
use ring::{digest, hmac};

const BODY: usize = 20;
const TAG: usize = 16;
const KEY: &str = "preview.key";

#[derive(Clone, Debug, PartialEq)]
pub struct Preview {
    tenant: [u8; 8],
    /// The VM's id.
    pub sandbox: String,
    pub port: u16,
    /// In seconds since the Unix epoch.
    pub expires: u32,
}

fn mark(tenant: &str) -> [u8; 8] {
    digest::digest(&digest::SHA256, tenant.as_bytes()).as_ref().as_chunks().0[0]
}

impl Preview {
    pub fn new(tenant: &str, sandbox: &str, port: u16, seconds: u32) -> Self {
        let expires = (crate::seconds_now() as u32).saturating_add(seconds);
        Self { tenant: mark(tenant), sandbox: sandbox.into(), port, expires }
    }

    pub fn is_of(&self, tenant: &str) -> bool {
        self.tenant == mark(tenant)
    }

    pub fn has_expired(&self) -> bool {
        crate::seconds_now() >= u64::from(self.expires)
    }
}

pub struct Signer(hmac::Key);

impl Signer {
    pub fn new(key: &[u8; 32]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, key))
    }

    /// Has this home's next server sign with `key`.
    pub fn install(home: &Path, key: &[u8; 32]) -> Result<()> {
        let folder = crate::folder(home);
        crate::drawer::create(&folder)?;
        firesteel_image::write_file(&folder.join(KEY), |output| Ok(output.write_all(key)?))
    }

    /// The key is made once, so that URLs outlive the server.
    pub(crate) fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(KEY);
        if !fs_err::exists(&path)? {
            firesteel_image::write_file(&path, |output| Ok(output.write_all(&random::<32>())?))?;
        }
        let key = fs_err::read(&path)?;
        ensure!(
            key.len() == 32,
            "{} is damaged; remove it, which ends every preview URL",
            path.display()
        );
        Ok(Self(hmac::Key::new(hmac::HMAC_SHA256, &key)))
    }

    /// The text is padded to be longer than a preview's body, so that it cannot pass for one.
    pub fn vouch(&self, text: &str) -> String {
        HEXLOWER.encode(hmac::sign(&self.0, format!("{text:0$}", BODY + 1).as_bytes()).as_ref())
    }

    pub fn has_vouched(&self, text: &str, tag: &str) -> bool {
        let (text, tag) = (format!("{text:0$}", BODY + 1), HEXLOWER.decode(tag.as_bytes()));
        tag.is_ok_and(|tag| hmac::verify(&self.0, text.as_bytes(), &tag).is_ok())
    }

    pub fn sign(&self, preview: &Preview) -> Result<String> {
        let id = HEXLOWER.decode(preview.sandbox.as_bytes())?;
        let body =
            [&preview.tenant[..], &id, &preview.port.to_be_bytes(), &preview.expires.to_be_bytes()]
                .concat();
        Ok(BASE32_DNSSEC.encode(&[&body, &hmac::sign(&self.0, &body).as_ref()[..TAG]].concat()))
    }

    pub fn verify(&self, text: &str) -> Option<Preview> {
        let bytes =
            BASE32_DNSSEC.decode(text.as_bytes()).ok().filter(|it| it.len() == BODY + TAG)?;
        let (body, tag) = bytes.split_at(BODY);
        // Both tags are signed once more, which compares them in constant time.
        let expected = hmac::sign(&self.0, &hmac::sign(&self.0, body).as_ref()[..TAG]);
        hmac::verify(&self.0, tag, expected.as_ref()).ok()?;
        Some(Preview {
            tenant: *body.first_chunk()?,
            sandbox: HEXLOWER.encode(&body[8..14]),
            port: u16::from_be_bytes([body[14], body[15]]),
            expires: u32::from_be_bytes(*body.last_chunk()?),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn a_name_reads_back_and_no_changed_one_does(id in "[0-9a-f]{12}", port: u16, seconds: u32, at in 0..58usize, letter in "[0-9a-v]") {
            let signer = |key: &[u8]| Signer(hmac::Key::new(hmac::HMAC_SHA256, key));
            let preview = Preview::new("acme", &id, port, seconds);
            let text = signer(b"one").sign(&preview).unwrap();
            prop_assert!(text.len() <= 63);
            prop_assert_eq!(signer(b"one").verify(&text.to_uppercase()), Some(preview));
            prop_assert_eq!(signer(b"two").verify(&text), None);
            let mut changed = text.clone();
            changed.replace_range(at..=at, &letter);
            prop_assert_eq!(signer(b"one").verify(&changed).is_some(), changed == text);
        }
    }
}
