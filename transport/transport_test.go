package transport_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	_ "github.com/ferrymq/ferry/transport/memory"
)

func TestURLsAsPeopleTypeThem(t *testing.T) {
	for _, url := range []string{"memory://", " memory://typed\r\n", "MEMORY://typed", "\uFEFFmemory://typed"} {
		conn, err := transport.Open(t.Context(), url)
		if err == nil {
			err = conn.Close(t.Context())
		}
		if err != nil {
			t.Errorf("%q: %v", url, err)
		}
	}
}

func TestBadURLsNameTheCauseAndNoSecret(t *testing.T) {
	for url, cause := range map[string]string{
		"\t\n":                     "empty",
		`"amqp://u:hunter2@host"`:  "quotes",
		"u:hunter2@localhost:5672": "no scheme",
		"kafka://u:hunter2@host":   `unknown URL scheme "kafka"`,
		"amqps://u:hunter2@host":   `import _ "github.com/ferrymq/ferry/transport/amqp"`,
	} {
		_, err := transport.Open(t.Context(), url)
		if !errors.Is(err, messaging.ErrInvalid) || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q: got %v, want an ErrInvalid with %q and no password", url, err, cause)
		}
	}
}
