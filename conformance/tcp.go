package conformance

import (
	"net/url"
	"strings"
	"testing"

	"github.com/ferrymq/ferry/internal/faultnet"
	"github.com/ferrymq/ferry/transport"
	"github.com/ferrymq/ferry/transport/driver"
)

// TCP returns a Harness for the broker at rawURL, which has one host and an
// explicit port. Each connection goes through a loopback proxy of its own,
// which is its Network.
func TCP(rawURL string) Harness {
	return Harness{Config: transport.Config{URL: rawURL}, Dial: dialThroughProxy}
}

func dialThroughProxy(t testing.TB, cfg transport.Config) (driver.Connector, Network) {
	t.Helper()
	u, err := url.Parse(strings.TrimSpace(cfg.URL))
	if err != nil || u.Port() == "" || strings.Contains(u.Host, ",") {
		// The parser's error would repeat the URL's password.
		t.Fatal("conformance: TCP needs a URL with one host and a port, such as scheme://127.0.0.1:5672")
	}
	proxy := faultnet.Start(t, u.Host)
	u.Host = proxy.Addr()
	cfg.URL = u.String()
	connector, err := cfg.Connector()
	if err != nil {
		t.Fatalf("conformance: %v", err)
	}
	return connector, proxy
}
