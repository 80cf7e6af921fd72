//! Sets a certificate's issuer and subject from DER. rcgen holds only one value for each attribute type, but
//! Kubernetes reads groups from several organizations, and a user's CA may have any name.

use rcgen::{Certificate, SigningKey};
use yasna::models::ObjectIdentifier;

use crate::{
    model::{Context, Result},
    pki::{CertSpec, encode_pem},
};

const COMMON_NAME_OID: &[u64] = &[2, 5, 4, 3];
const ORGANIZATION_OID: &[u64] = &[2, 5, 4, 10];
/// The indices of `issuer` and `subject` among the fields of a version 3 `TBSCertificate` (RFC 5280).
const ISSUER_INDEX: usize = 3;
const SUBJECT_INDEX: usize = 5;

/// Returns `certificate` as PEM, with the names `issuer` and `subject` and a new signature by `issuer_key`.
pub(super) fn replace_names(
    certificate: &Certificate,
    issuer: Vec<u8>,
    subject: Vec<u8>,
    issuer_key: &impl SigningKey,
) -> Result<String> {
    let (mut fields, algorithm) = yasna::parse_der(certificate.der(), |reader| {
        reader.read_sequence(|reader| {
            let fields = reader.next().collect_sequence_of(|field| field.read_der())?;
            let (algorithm, _signature) = (reader.next().read_der()?, reader.next().read_der()?);
            Ok((fields, algorithm))
        })
    })
    .or_internal_error("cannot parse a new certificate")?;
    (fields[ISSUER_INDEX], fields[SUBJECT_INDEX]) = (issuer, subject);
    let signed_data = yasna::construct_der(|writer| {
        writer.write_sequence(|writer| fields.iter().for_each(|field| writer.next().write_der(field)))
    });
    let signature = issuer_key.sign(&signed_data).or_internal_error("cannot sign a certificate")?;
    let der = yasna::construct_der(|writer| {
        writer.write_sequence(|writer| {
            writer.next().write_der(&signed_data);
            writer.next().write_der(&algorithm);
            writer.next().write_bitvec_bytes(&signature, 8 * signature.len());
        })
    });
    Ok(encode_pem("CERTIFICATE", der))
}

pub(super) fn encode_subject(spec: &CertSpec) -> Vec<u8> {
    let organizations = spec.groups.iter().map(|group| (ORGANIZATION_OID, group));
    yasna::construct_der(|writer| {
        writer.write_sequence(|writer| {
            for (oid, value) in [(COMMON_NAME_OID, &spec.user)].into_iter().chain(organizations) {
                writer.next().write_set(|writer| {
                    writer.next().write_sequence(|writer| {
                        writer.next().write_oid(&ObjectIdentifier::from_slice(oid));
                        writer.next().write_utf8_string(value);
                    })
                });
            }
        })
    })
}
