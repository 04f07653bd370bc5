package endpoint

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

func TestParse(t *testing.T) {
	for url, want := range map[string]string{
		"realm://":                          "realm://localhost:17352",
		"realm://mq":                        "realm://mq:17352",
		"realm://mq:":                       "realm://mq:17352",
		"realm://:99/":                      "realm://localhost:99",
		"realms://mq:443/acme/?":            "realms://mq:443/acme",
		"realm://[::1]":                     "realm://[::1]:17352",
		"realm://[fe80::1%25lo]:1":          "realm://[fe80::1%25lo]:1",
		"realm://mq/a%2Fb%20c":              "realm://mq:17352/a%2Fb%20c",
		"realm://a.b-c_d=@mq":               "realm://mq:17352 token=a.b-c_d=",
		"realm://:t@mq":                     "realm://mq:17352 token=t",
		"realm://t:@mq":                     "realm://mq:17352 token=t",
		"realm://me@x+y%2F@mq":              "realm://mq:17352 token=me@x+y/",
		"realm://mq?role=Consumer&key=a+b=": "realm://mq:17352 role=consumer key=a+b=",
		"realm://mq/?key=a@b/c%26&&role=":   "realm://mq:17352 key=a@b/c&",
		"realm://mq?compat=tyo":             "realm://mq:17352 compat",
	} {
		e, err := Parse(url, driver.Options{})
		if err != nil {
			t.Errorf("%s: %v", url, err)
			continue
		}
		got := e.String()
		for _, field := range [][2]string{{"token", e.token}, {"role", e.Role}, {"key", e.Key}} {
			if field[1] != "" {
				got += " " + field[0] + "=" + field[1]
			}
		}
		if e.Compat {
			got += " compat"
		}
		if got != want {
			t.Errorf("%s: got %s, want %s", url, got, want)
		}
	}
}

func TestParseRefusesWithoutEchoingSecrets(t *testing.T) {
	for url, hint := range map[string]string{
		"realm:SECRET@mq":                  "write it as",
		"realm://user:SECRET@mq":           "not user:password",
		"realm://user:SECRET":              "host or port",
		"realm://SECRET/SECRET@mq":         "%2F",
		"realm://SECRET?SECRET@mq":         "%3F",
		"realm://SECRET?SECRET=@mq":        "%3F",
		"realm://SECRET#SECRET@mq":         "%23",
		"realm://SECRET%@mq":               "%25",
		"realm://SECRET\n@mq":              "control character",
		"realm://SECRET@mq:65536":          "1 to 65535",
		"realm://SECRET@mq:0":              "1 to 65535",
		"realm://SECRET@a,b":               "one host",
		"realm://SECRET@::1":               "brackets",
		"realm://SECRET@m q":               "host or port",
		"realm://mq/a/b":                   "one realm",
		"realm://mq/a%00":                  "text",
		"realm://mq/acme&key=SECRET":       `follow a "?"`,
		"realm://mq?key=SECRET&SECRET=":    "%26",
		"realm://mq?key=SECRET%":           "%25",
		"realm://mq?SECRET":                "unknown parameter",
		"realm://mq?token=SECRET":          `unknown parameter "token"`,
		"realm://mq?channel_max=1":         `unknown parameter "channel_max"`,
		"realm://mq?key=SECRET&key=SECRET": "twice",
		"realm://mq?role=SECRET":           "one of producer",
		"realm://mq?compat=1":              "tyo",
		"realm://mq?heartbeat=-1":          "seconds",
		"realm://mq?connection_timeout=5s": "milliseconds",
	} {
		_, err := Parse(url, driver.Options{})
		if !errors.Is(err, messaging.ErrInvalid) || !strings.Contains(err.Error(), hint) || strings.Contains(err.Error(), "SECRET") {
			t.Errorf("%q: got %v, want ErrInvalid with %q and no secret", url, err, hint)
		}
	}
}

func TestParametersOverrideOptions(t *testing.T) {
	opts := driver.Options{Heartbeat: time.Minute, ConnectTimeout: time.Hour}
	for url, want := range map[string]string{
		"realm://mq": "1m0s 1h0m0s",
		"realm://mq?heartbeat=3&connection_timeout=250": "3s 250ms",
		"realm://mq?heartbeat=0":                        "0s 1h0m0s",
	} {
		e, err := Parse(url, opts)
		if err != nil {
			t.Fatal(err)
		}
		if got := fmt.Sprint(e.Heartbeat, e.ConnectTimeout); got != want {
			t.Errorf("%s: got %s, want %s", url, got, want)
		}
	}
}

func TestTLSConfigNeedsTheTLSScheme(t *testing.T) {
	if _, err := Parse("realm://mq", driver.Options{TLS: new(tls.Config)}); !errors.Is(err, messaging.ErrInvalid) {
		t.Errorf("got %v, want ErrInvalid", err)
	}
}

func TestCredentialsReplaceTheToken(t *testing.T) {
	given := driver.Credentials{Password: "fresh"}
	e, err := Parse("realm://stale@mq", driver.Options{Credentials: func(context.Context) (driver.Credentials, error) { return given, nil }})
	if err != nil {
		t.Fatal(err)
	}
	if token, err := e.Token(t.Context()); token != "fresh" || err != nil {
		t.Errorf("got %q, %v", token, err)
	}
	given.Username = "me"
	if _, err := e.Token(t.Context()); !errors.Is(err, messaging.ErrInvalid) {
		t.Errorf("with a Username: got %v, want ErrInvalid", err)
	}
}

func FuzzParse(f *testing.F) {
	f.Add("t%2F@[::1]:5/acme?role=both&key=k&heartbeat=1")
	f.Add("mq:/")
	f.Fuzz(func(t *testing.T, rest string) {
		e, err := Parse("realm://"+rest, driver.Options{})
		if err != nil {
			if !errors.Is(err, messaging.ErrInvalid) {
				t.Fatal(err)
			}
			return
		}
		if e.Host == "" || strings.Contains(e.Host, "@") {
			t.Fatalf("the host is %q", e.Host)
		}
	})
}
