// Package driver is the contract that a transport implements. Applications do
// not use it.
//
// A driver maps one live link to its wire and classifies its errors. Ferry
// builds the rest on top, once for all drivers: validation, defaults,
// reconnecting and setting up again, publish retries, concurrency and key
// order, the retry decision, timeouts, draining and RPC. So a driver receives
// only valid input, and never reconnects.
//
// Methods are called concurrently unless they say otherwise. One that takes a
// context returns when it ends or the link does, whatever the broker is
// doing; an ended context leaves the link up and undoes what the call began.
// Errors wrap the sentinels of package messaging, or ErrLinkDown, and hold no
// secret. What the transport cannot do is a messaging.ErrUnsupported that
// names the feature. Package conformance tests all of this.
package driver

import (
	"context"
	"crypto/tls"
	"time"

	"github.com/ferrymq/ferry/messaging"
)

// A Factory makes a Connector from a URL, whose surrounding space is trimmed
// and whose scheme is in lower case. It does not dial. A bad URL, an unknown
// parameter included, is a messaging.ErrInvalid that repeats no secret.
type Factory func(rawURL string, opts Options) (Connector, error)

// Options are the settings of transport.Config that concern a driver. Zero
// means the driver's default, and the URL's parameters override them.
type Options struct {
	Name           string // labels the connection at the broker
	TLS            *tls.Config
	Credentials    func(context.Context) (Credentials, error) // asked at each Connect
	ConnectTimeout time.Duration
	Heartbeat      time.Duration
	ChannelMax     int
}

// Credentials replace those in the URL. A token is a Password with no Username.
type Credentials struct{ Username, Password string }

// A Connector makes the links of one connection, one at a time. It outlives
// them, so it holds what lets a new link reclaim an old one's names.
type Connector interface {
	// Info describes the transport.
	Info() Info
	// Connect makes one attempt. Open gives up at once on an error that is
	// messaging.ErrUnauthorized, ErrInvalid, ErrNotFound or ErrUnsupported.
	Connect(ctx context.Context, l LinkListener) (Link, error)
}

// Info describes a Connector.
type Info struct {
	System         string        // the kind of broker, such as "rabbitmq"
	Address        string        // for errors and logs: no secrets
	ConnectTimeout time.Duration // bounds Open, and each later Connect; 30 s if zero
	Lacks          Feature       // refused before they reach the driver
}

// A Feature is a set of things that a transport may lack.
type Feature uint

// The features that Ferry refuses on a driver's behalf.
const (
	Exchanges Feature = 1 << iota // Message.Exchange, and a Topology's exchanges and bindings
	Mandatory                     // PublisherConfig.Mandatory
	Native                        // Message.Native
)

// A LinkListener hears a link's news. Its methods neither block nor call the
// driver, so they may be called with a lock held.
type LinkListener interface {
	// Blocked reports why the broker takes no publishes, or "" once it does.
	Blocked(reason string)
	// Warn reports trouble that the driver is working around.
	Warn(err error)
}

// A Link is one live connection to a broker. When it ends so do its streams,
// claims and watches, and the messages that it held go back to their queues.
// A Link may also implement Admin.
type Link interface {
	// Declare creates t. If t has an unnamed queue, it returns the name that
	// the broker chose.
	Declare(ctx context.Context, t messaging.Topology) (generated string, err error)

	// Send publishes a batch in order. Its error is one for the whole batch,
	// or a *messaging.BatchError with one for each message:
	//
	//   - messaging.ErrUnconfirmed: it may have been delivered;
	//   - ErrLinkDown or messaging.ErrBlocked alone: it was not delivered, and
	//     is sent again until the caller's deadline;
	//   - any other: it was not delivered, and is not sent again.
	//
	// Concurrent calls should share round trips. Send neither changes b nor
	// keeps it, its bytes or ctx past its return. Asking for ctx.Done may
	// start a timer, so ask only when about to wait.
	Send(ctx context.Context, b *Batch) error
	// Flush waits until the broker has what was sent without confirmation.
	Flush(ctx context.Context) error

	// Consume creates src's queue and binding as its Kind asks, and starts
	// receiving. The listener may be called before Consume returns.
	Consume(ctx context.Context, src Source, l StreamListener) (Stream, error)
	// Remove deletes the queue that Consume made for src, with all that
	// belongs to it, unless it has a consumer.
	Remove(ctx context.Context, src Source) error

	// Claim holds a name until it is released. A consumer's name that another
	// Connector holds is a messaging.ErrNameTaken. A link has at most one
	// claim on a role and name.
	Claim(ctx context.Context, role messaging.Role, name string) (release func(context.Context) error, err error)
	// Watch calls f with a name's present state before it returns, then with
	// each change; repeats do no harm. f does not block, and neither may stop.
	Watch(ctx context.Context, role messaging.Role, name string, f func(online bool)) (stop func(), err error)

	// Done is closed when the link has ended. It is closed before any call
	// fails, or any stream ends, for that reason.
	Done() <-chan struct{}
	// Err says why the link ended.
	Err() error
	// Close flushes and says goodbye, or just drops the link once ctx ends.
	// It is called once on every link, ended or not, and leaves no goroutine.
	Close(ctx context.Context) error
}

// Admin is the optional administration of a Link. Its methods are those of
// messaging.Admin, but for Get.
type Admin interface {
	Inspect(ctx context.Context, queue string) (messaging.QueueInfo, error)
	// Get takes one message into in. It is settled through the returned
	// Settler, which is then closed.
	Get(ctx context.Context, queue string, in *Inbound) (Settler, error)
	DeadLetters(ctx context.Context, queue string, limit int) ([]messaging.DeadLetter, error)
	Replay(ctx context.Context, queue string, ids ...string) (int, error)
	Discard(ctx context.Context, queue string, ids ...string) (int, error)
	Purge(ctx context.Context, queue string) (int, error)
	Unbind(ctx context.Context, b messaging.Binding) error
	DeleteQueue(ctx context.Context, queue string) error
	DeleteExchange(ctx context.Context, exchange string) error
}
