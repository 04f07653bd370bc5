// Package memory is the in-process transport, and a kit for testing code that
// uses Ferry. Importing it registers the scheme "memory".
//
// In a test, [Open] gives a connection to a [Broker] of the test's own, which
// can wait for work to finish, show what was published, and inject faults.
//
// # Address
//
// Connections to memory://NAME share a broker, which lasts as long as the
// process. NAME may be empty. The URL takes no user and no parameters, and a
// Config's TLS, Credentials, Heartbeat and ChannelMax have nothing to act on.
//
// # Guarantees
//
// Those of every transport, except that nothing outlives the process.
//
// # Mapping
//
// Queues and topics are native. Exchanges route as on RabbitMQ: direct, topic,
// fanout, headers and exchange to exchange, with the amq.* ones predeclared.
// Topics pass through no exchange, so there is none called "ferry".
//
// The arguments x-dead-letter-exchange, x-dead-letter-routing-key,
// x-message-ttl, x-max-length, x-overflow, x-expires and alternate-exchange
// work. Those that only place a queue in a cluster, such as x-queue-type, are
// accepted. Any other "x-" argument is a messaging.ErrUnsupported.
//
// A Message.Native that is a map with string keys, such as typed AMQP headers,
// is carried as a deep copy, and a headers exchange matches on it. Any other is
// a messaging.ErrUnsupported.
//
// # Limits
//
// A broker holds 1 GiB of messages, counting a copy for each queue. Past that a
// publish fails with messaging.ErrUnconfirmed. A subscription holds at most
// 64 MiB unsettled, whatever its Prefetch.
package memory

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	"github.com/ferrymq/ferry/transport/driver"
)

const scheme = "memory://"

func init() { transport.Register("memory", newConnector) }

var registry = struct {
	sync.Mutex
	brokers map[string]*Broker
}{brokers: map[string]*Broker{}}

// brokerNamed returns the broker with a name, starting it if need be.
func brokerNamed(name string, kit bool) *Broker {
	registry.Lock()
	defer registry.Unlock()
	if registry.brokers[name] == nil {
		registry.brokers[name] = newBroker(name, kit)
	}
	return registry.brokers[name]
}

func parseURL(rawURL string) (name string, err error) {
	name, query, _ := strings.Cut(strings.TrimPrefix(rawURL, scheme), "?")
	if strings.Contains(name, "@") {
		return "", fmt.Errorf("%w: a memory URL takes no user or password; write memory://NAME", messaging.ErrInvalid)
	}
	if query != "" {
		parameter, _, _ := strings.Cut(query, "=")
		return "", fmt.Errorf("%w: unknown URL parameter %q; a memory URL takes none, so write memory://NAME", messaging.ErrInvalid, parameter)
	}
	return strings.TrimSuffix(name, "/"), nil
}

type connector struct {
	broker  *Broker
	network Network
	timeout time.Duration
}

func newConnector(rawURL string, opts driver.Options) (driver.Connector, error) {
	name, err := parseURL(rawURL)
	if err != nil {
		return nil, err
	}
	return &connector{broker: brokerNamed(name, false), timeout: opts.ConnectTimeout}, nil
}

func (c *connector) Info() driver.Info {
	return driver.Info{System: "memory", Address: c.broker.URL(), ConnectTimeout: c.timeout}
}

func (c *connector) Connect(_ context.Context, listener driver.LinkListener) (driver.Link, error) {
	// A link here ends at both ends at once, so it needs no token to evict a ghost.
	l := &link{broker: c.broker, network: &c.network, Session: c.broker.engine.Connect("", listener)}
	if err := l.attach(); err != nil {
		l.detach()
		return nil, err
	}
	return l, nil
}
