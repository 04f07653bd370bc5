package rabbittest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"
)

// Certificate names the PEM files of a certificate and of its key.
type Certificate struct{ CertFile, KeyFile string }

// authority signs a cluster's certificates.
type authority struct {
	dir          string
	cert         *x509.Certificate
	key          *ecdsa.PrivateKey
	root, server Certificate
}

var errNoTLS = errors.New("rabbittest: the node was started without Options.TLS")

// TLSAddr is the TLS listener's host:port, given Options.TLS. Its certificate
// is for localhost and 127.0.0.1.
func (n *Node) TLSAddr() string { return loopback(n.tlsPort) }

// CAFile is the PEM file of the authority behind the node's and its clients'
// certificates, or "" without Options.TLS.
func (n *Node) CAFile() string {
	if n.cluster.certs == nil {
		return ""
	}
	return n.cluster.certs.root.CertFile
}

// IssueCertificate makes a client certificate that the node trusts.
func (n *Node) IssueCertificate(commonName string) (Certificate, error) {
	if n.cluster.certs == nil {
		return Certificate{}, errNoTLS
	}
	return n.cluster.certs.issue(&x509.Certificate{
		Subject:     pkix.Name{CommonName: commonName},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	})
}

// ClientTLS trusts the node, and shows a certificate for commonName unless
// that is empty.
func (n *Node) ClientTLS(commonName string) (*tls.Config, error) {
	if n.cluster.certs == nil {
		return nil, errNoTLS
	}
	config := &tls.Config{RootCAs: x509.NewCertPool(), MinVersion: tls.VersionTLS12}
	config.RootCAs.AddCert(n.cluster.certs.cert)
	if commonName == "" {
		return config, nil
	}
	files, err := n.IssueCertificate(commonName)
	if err != nil {
		return nil, err
	}
	pair, err := tls.LoadX509KeyPair(files.CertFile, files.KeyFile)
	if err != nil {
		return nil, err
	}
	config.Certificates = []tls.Certificate{pair}
	return config, nil
}

func (n *Node) tlsSettings(requireClientCert bool) []string {
	certs := n.cluster.certs
	return []string{
		"listeners.ssl.1 = " + n.TLSAddr(),
		"ssl_options.cacertfile = " + certs.root.CertFile,
		"ssl_options.certfile = " + certs.server.CertFile,
		"ssl_options.keyfile = " + certs.server.KeyFile,
		"ssl_options.verify = verify_peer",
		fmt.Sprint("ssl_options.fail_if_no_peer_cert = ", requireClientCert),
		"ssl_cert_login_from = common_name",
		"auth_mechanisms.1 = PLAIN",
		"auth_mechanisms.2 = AMQPLAIN",
		"auth_mechanisms.3 = EXTERNAL",
	}
}

func newAuthority(dir string) (a *authority, err error) {
	a = &authority{dir: dir}
	a.root, err = a.issue(&x509.Certificate{
		Subject:               pkix.Name{CommonName: "rabbittest"},
		KeyUsage:              x509.KeyUsageCertSign,
		IsCA:                  true,
		BasicConstraintsValid: true,
	})
	if err != nil {
		return nil, err
	}
	a.server, err = a.issue(&x509.Certificate{
		Subject:     pkix.Name{CommonName: "localhost"},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		DNSNames:    []string{"localhost"},
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
	})
	return a, err
}

// issue signs template for a new key. A CA's template signs itself, and
// becomes the authority.
func (a *authority) issue(template *x509.Certificate) (Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return Certificate{}, err
	}
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(24*time.Hour)
	if template.IsCA {
		a.cert, a.key = template, key
	}
	certDER, err := x509.CreateCertificate(rand.Reader, template, a.cert, key.Public(), a.key)
	if err != nil {
		return Certificate{}, err
	}
	if template.IsCA {
		if a.cert, err = x509.ParseCertificate(certDER); err != nil {
			return Certificate{}, err
		}
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return Certificate{}, err
	}
	base := filepath.Join(a.dir, rand.Text())
	files := Certificate{CertFile: base + ".crt", KeyFile: base + ".key"}
	return files, errors.Join(
		os.WriteFile(files.CertFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER}), 0o600),
		os.WriteFile(files.KeyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}), 0o600),
	)
}
