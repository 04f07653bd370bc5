package amqp

import (
	"crypto/tls"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

func TestURLsAsPeopleTypeThem(t *testing.T) {
	for raw, want := range map[string]string{
		"amqp://":                          "guest guest [localhost:5672] /",
		"amqps://":                         "guest guest [localhost:5671] /",
		"amqp://127.0.0.1:":                "guest guest [127.0.0.1:5672] /",
		"amqp://host/":                     "guest guest [host:5672] /",
		"amqp://host:/?":                   "guest guest [host:5672] /",
		"amqp://host//":                    "guest guest [host:5672] /",
		"amqp://host/%2f":                  "guest guest [host:5672] /",
		"amqp://host/%2Fprod":              "guest guest [host:5672] /prod",
		"amqp://host/prod/":                "guest guest [host:5672] prod",
		"amqp://:5673/my%20vhost":          "guest guest [localhost:5673] my vhost",
		"amqp://[::1]":                     "guest guest [[::1]:5672] /",
		"amqp://[fe80::1%25eth0]:1":        "guest guest [[fe80::1%eth0]:1] /",
		"amqp://u@my_host":                 "u guest [my_host:5672] /",
		"amqp://u:@host":                   "u  [host:5672] /",
		"amqp://u:a:b+c,d@host":            "u a:b+c,d [host:5672] /",
		"amqp://u%40x:p%40%2f%23%3F%25@h":  "u@x p@/#?% [h:5672] /",
		"amqp://u:p@a:1, b,[::1]:3/prod":   "u p [a:1 b:5672 [::1]:3] prod",
		"amqps://u:p@a,b?heartbeat=5":      "u p [a:5671 b:5671] /",
		"amqp://host?channel_max=1&":       "guest guest [host:5672] /",
		"amqp://host/v?exchange=my.events": "guest guest [host:5672] v",
	} {
		s, err := parseURL(raw, driver.Options{})
		if got := fmt.Sprintf("%s %s %v %s", s.login.Username, s.login.Password, s.hosts, s.vhost); err != nil || got != want {
			t.Errorf("%s: got %q, %v; want %q", raw, got, err, want)
		}
	}
}

func TestParametersOverrideOptions(t *testing.T) {
	opts := driver.Options{Heartbeat: 1500 * time.Millisecond, ConnectTimeout: time.Minute, ChannelMax: 100}
	for query, want := range map[string]string{
		"": "2s 1m0s 100",
		"heartbeat=30&connection_timeout=5000&channel_max=7": "30s 5s 7",
		"heartbeat=0&channel_max=0":                          "0s 1m0s 1",
		"heartbeat=-1&channel_max=99999":                     "0s 1m0s 100",
	} {
		s, err := parseURL("amqp://host?"+query, opts)
		if got := fmt.Sprint(s.heartbeat, s.connectTimeout, s.channelMax); err != nil || got != want {
			t.Errorf("%q: got %q, %v; want %q", query, got, err, want)
		}
	}
}

func TestBadURLsNameTheCauseAndNoSecret(t *testing.T) {
	for raw, cause := range map[string]string{
		"amqp://u:hunter@2@host":                        "percent-encoded",
		"amqp://u:12/hunter@host":                       "percent-encoded",
		"amqp://u:12?hunter@host":                       "percent-encoded",
		"amqp://u:12#hunter@host":                       "percent-encoded",
		"amqp://u:hunter%zz@host":                       "percent-encoded",
		"amqp://u:hunter 2@host":                        "percent-encoded",
		"amqp://u:hunter":                               "port",
		"amqp://u:hunter@host:70000":                    "port",
		"amqp://u:hunter@::1":                           "brackets",
		"amqp://u:hunter@[host]":                        "IPv6",
		"amqp://u:hunter@a;b":                           "commas",
		"amqp://u:hunter@a,":                            "empty",
		"amqp://u:hunter@h?password=hunter":             `"password" is unknown`,
		"amqp://u:hunter@h?heartbeat=10s":               "seconds",
		"amqp://u:hunter@h?heartbeat=1&heartbeat=2":     "more than once",
		"amqp://u:hunter@h?heartbeat=1;channel_max=2":   "malformed",
		"amqp://u:hunter@h?connection_timeout=0":        "milliseconds",
		"amqp://u:hunter@h?channel_max=many":            "number",
		"amqp://u:hunter@h?exchange=":                   "topic exchange",
		"amqp://u:hunter@h?auth_mechanism=hunter":       "plain or external",
		"amqp://u:hunter@h?cacertfile=ca.pem":           "amqps://",
		"amqps://u:hunter@h?certfile=c.pem":             "together",
		"amqp://u:hunter@h/" + strings.Repeat("v", 256): "vhost",
	} {
		_, err := parseURL(raw, driver.Options{})
		if !errors.Is(err, messaging.ErrInvalid) || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), "hunter") {
			t.Errorf("%s: got %v; want ErrInvalid with %q and no password", raw, err, cause)
		}
	}
	if _, err := parseURL("amqp://host", driver.Options{TLS: &tls.Config{}}); !errors.Is(err, messaging.ErrInvalid) {
		t.Errorf("TLS settings with amqp://: got %v; want ErrInvalid", err)
	}
}
