package amqp_test

import (
	"testing"
	"time"

	"github.com/rabbitmq/amqp091-go"
	"go.uber.org/goleak"

	"github.com/ferrymq/ferry/conformance"
	"github.com/ferrymq/ferry/internal/rabbittest"
	"github.com/ferrymq/ferry/transport/amqp"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestConformance(t *testing.T) { conformance.Run(t, harnessOn(rabbittest.Shared(t).Vhost(t))) }

func TestModel(t *testing.T) { conformance.RunModel(t, harnessOn(rabbittest.Shared(t).Vhost(t))) }

func harnessOn(v rabbittest.Vhost) func(*testing.T) conformance.Harness {
	return func(*testing.T) conformance.Harness {
		h := conformance.TCP(v.URL())
		h.RefusedURL = v.URLAs("guest", "not-the-password")
		h.Native = amqp.Table{"count": int64(7), "ratio": 0.5, "nested": amqp.Table{"ok": true}}
		h.PublishForeign = func(t testing.TB, queue string, body []byte) {
			publishRaw(t, rawChannel(t, v.URL()), "", queue, amqp091.Publishing{Body: body, Headers: amqp.Table{
				"x-delivery-count": int64(1000),
				"x-death":          "not an array",
				"ferry-call":       int64(0),
				"ferry-attempt":    "many",
				"ferry-expires":    []any{1.5},
				"ferry-from":       int32(3),
				"CC":               []any{"nowhere"},
				"":                 nil,
				"when":             time.Unix(1700000000, 0),
				"bytes":            []byte{0xff, 0},
			}})
		}
		return h
	}
}
