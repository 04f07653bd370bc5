package conformance

import (
	"testing"
	"time"

	"github.com/ferrymq/ferry/transport"
	"github.com/ferrymq/ferry/transport/driver"
)

// A Harness tells the suite how to reach a broker and what its transport
// lacks. Config and Dial are needed; [TCP] fills in both.
type Harness struct {
	// Config reaches the broker. The suite sets its Logger, OnEvent and
	// Middleware.
	Config transport.Config
	// Dial returns a Connector for cfg, which is Config, with the Network that
	// carries the links of that Connector and of no other.
	Dial func(t testing.TB, cfg transport.Config) (driver.Connector, Network)

	// Lacks is what the transport refuses. It must equal the driver's Info.Lacks.
	Lacks driver.Feature
	// LacksAdmin says that the driver's links do not implement driver.Admin.
	LacksAdmin bool

	// RefusedURL is the broker's URL with credentials that it refuses. It is
	// empty for a broker that admits everyone.
	RefusedURL string
	// Native is a Message.Native that the driver accepts and gives back on
	// delivery. It is needed unless the transport lacks driver.Native.
	Native any
	// PublishForeign sends body to an existing queue as a client other than
	// Ferry would, with the most awkward headers that the wire allows. It is
	// nil for a broker that has no such clients.
	PublishForeign func(t testing.TB, queue string, body []byte)

	// Patience bounds each wait for something that must happen: 30 s if zero.
	// Only a case that fails waits that long.
	Patience time.Duration
}

// A Network carries the links of one connection. The suite crashes a process
// by taking its Network down for good.
//
// If it also has a method Links() int that counts its open sockets, as [TCP]'s
// does, the suite checks that closing the connection leaves none.
type Network interface {
	// Cut drops the live links with no goodbye, in a way that both ends
	// notice. New links may be made at once.
	Cut()
	// Down is Cut, and also refuses new links until Restore.
	Down()
	// Restore ends a Down, if there is one.
	Restore()
}
