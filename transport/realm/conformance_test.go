package realm_test

import (
	"testing"

	"github.com/ferrymq/ferry/conformance"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/server"
)

func harnesses(t *testing.T) func(*testing.T) conformance.Harness {
	n := serve(t, server.Config{Auth: server.Auth{Enabled: true, Tokens: []server.Token{{Token: "manager-token", Role: server.RoleManager}}}})
	return func(*testing.T) conformance.Harness {
		h := conformance.TCP(n.urlAs("manager-token"))
		h.Lacks = driver.Exchanges | driver.Native
		h.RefusedURL = n.urlAs("not-a-known-token")
		return h
	}
}

func TestConformance(t *testing.T) {
	t.Parallel()
	conformance.Run(t, harnesses(t))
}

func TestModel(t *testing.T) {
	t.Parallel()
	conformance.RunModel(t, harnesses(t))
}
