package memory_test

import (
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/ferrymq/ferry/conformance"
	"github.com/ferrymq/ferry/transport"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/memory"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestConformance(t *testing.T) { conformance.Run(t, newHarness) }

func TestModel(t *testing.T) { conformance.RunModel(t, newHarness) }

// newHarness uses a plain broker, not the kit's, since that is what programs get.
func newHarness(*testing.T) conformance.Harness {
	return conformance.Harness{
		Config: transport.Config{URL: "memory://conformance"},
		Dial: func(t testing.TB, cfg transport.Config) (driver.Connector, conformance.Network) {
			connector, network, err := memory.Dial(cfg)
			if err != nil {
				t.Fatal(err)
			}
			return connector, network
		},
		Native: map[string]any{"count": int64(3), "at": time.Unix(1e9, 0), "list": []any{true, []byte{1}, map[string]any{"a": nil}}},
	}
}
