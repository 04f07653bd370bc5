package cli

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	"github.com/ferrymq/ferry/transport/realm/server"
)

const (
	defaultTimeout        = 30 * time.Second
	defaultConnectTimeout = 5 * time.Second
)

// defaultURL is where "ferry serve" listens.
var defaultURL = "realm://" + server.DefaultAddress

// brokerFlags say which broker to use, and how.
type brokerFlags struct {
	url                     string
	caFile                  string
	certificate             certificateFlags
	timeout, connectTimeout positiveDuration
}

func (b *brokerFlags) register(cmd *cobra.Command) {
	flags := cmd.PersistentFlags()
	// FERRY_URL is not the flag's default, which help would print.
	flags.StringVar(&b.url, "url", "", "the broker's `URL` (default $FERRY_URL, else "+defaultURL+")")
	flags.Var(&b.timeout, "timeout", "how long to wait for each answer (default 30s)")
	flags.StringVar(&b.caFile, "tls-ca", "", "trust the authorities in this PEM `FILE`")
	completeFiles(cmd, "tls-ca")
	b.certificate.register(cmd)
}

// certificateFlags name the certificate that a client or a server presents.
type certificateFlags struct{ certFile, keyFile string }

func (c *certificateFlags) register(cmd *cobra.Command) {
	cmd.PersistentFlags().StringVar(&c.certFile, "tls-cert", "", "present the certificate in this PEM `FILE`")
	cmd.PersistentFlags().StringVar(&c.keyFile, "tls-key", "", "the PEM `FILE` with that certificate's key")
	completeFiles(cmd, "tls-cert", "tls-key")
}

// load returns nil if no certificate was named.
func (c certificateFlags) load() (*tls.Config, error) {
	if c == (certificateFlags{}) {
		return nil, nil
	}
	if c.certFile == "" || c.keyFile == "" {
		return nil, usagef("--tls-cert and --tls-key go together; give both")
	}
	certificate, err := tls.LoadX509KeyPair(c.certFile, c.keyFile)
	if err != nil {
		return nil, usagef("--tls-cert and --tls-key: %w", err)
	}
	return &tls.Config{Certificates: []tls.Certificate{certificate}}, nil
}

// tlsConfig returns nil if no TLS flag was given.
func (b *brokerFlags) tlsConfig() (*tls.Config, error) {
	config, err := b.certificate.load()
	if err != nil || b.caFile == "" {
		return config, err
	}
	authorities, err := os.ReadFile(b.caFile)
	if err != nil {
		return nil, usagef("--tls-ca: %w", err)
	}
	config = cmp.Or(config, new(tls.Config))
	config.RootCAs = x509.NewCertPool()
	if !config.RootCAs.AppendCertsFromPEM(authorities) {
		return nil, usagef("--tls-ca: %s holds no certificate in PEM form", b.caFile)
	}
	return config, nil
}

// givenURL is empty if the user named no broker.
func (a *app) givenURL() string { return cmp.Or(a.broker.url, a.Getenv("FERRY_URL")) }

func schemeOf(url string) string {
	scheme, _, _ := strings.Cut(url, "://")
	return strings.ToLower(strings.Trim(scheme, " \t\r\n\uFEFF"))
}

func (a *app) transportConfig() (transport.Config, error) {
	url := cmp.Or(a.givenURL(), defaultURL)
	tlsConfig, err := a.broker.tlsConfig()
	if scheme := schemeOf(url); tlsConfig != nil && (scheme == "amqp" || scheme == "realm") {
		err = usagef("%s:// is not encrypted, so it takes no --tls flags; use %[1]ss://", scheme)
	}
	return transport.Config{
		URL: url, Name: "ferry command",
		TLS: tlsConfig, ConnectTimeout: cmp.Or(time.Duration(a.broker.connectTimeout), defaultConnectTimeout),
	}, err
}

// bounded gives one exchange with the broker its time limit.
func (a *app) bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, cmp.Or(time.Duration(a.broker.timeout), defaultTimeout))
}

// uninterrupted is bounded, for work that an interrupt lets finish.
func (a *app) uninterrupted(ctx context.Context) (context.Context, context.CancelFunc) {
	return a.bounded(context.WithoutCancel(ctx))
}

// A session is an open connection.
type session struct {
	messaging.Connection
	address string // the URL without its secrets
	// shutOut gets the broker's refusal of the credentials, should it come on
	// reconnecting. A command has no others to try.
	shutOut <-chan error
}

// withBroker runs work on a broker that outlives the command.
func (a *app) withBroker(ctx context.Context, work func(session) error) error {
	if schemeOf(a.givenURL()) == "memory" {
		return explain(withCode(ExitUsage, errors.New("a memory:// broker lives inside one process, so this command would be alone on it and its messages lost")),
			`start a broker with "ferry serve", and use the URL that it prints`)
	}
	return a.withAnyBroker(ctx, work)
}

// withAnyBroker connects, runs work, and drains the connection.
func (a *app) withAnyBroker(ctx context.Context, work func(session) error) error {
	config, err := a.transportConfig()
	if err != nil {
		return err
	}
	connector, err := config.Connector()
	if err != nil {
		return err
	}
	address := connector.Info().Address
	reporter := &eventReporter{console: &a.console, shutOut: make(chan error, 1)}
	config.OnEvent = reporter.report
	stop := a.busy("connecting to " + address)
	conn, err := config.OpenConnector(ctx, connector)
	stop()
	if err != nil {
		return a.explainConnect(err)
	}
	err = work(session{conn, address, reporter.shutOut})

	ctx, cancel := a.uninterrupted(ctx)
	defer cancel()
	closeErr := conn.Close(ctx)
	if err != nil && closeErr != nil {
		a.warnf("%s", describe(closeErr))
	}
	return cmp.Or(err, closeErr)
}

// explainConnect says what to do about a failure to connect.
func (a *app) explainConnect(err error) error {
	if untrusted, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return explain(withCode(ExitUnavailable, untrusted),
			"the URL's host must be one that the certificate names; to trust a private authority, give --tls-ca FILE")
	}
	switch code := exitCode(err); {
	case code == ExitUnauthorized:
		return explain(err, "credentials go in the URL, as amqp://USER:PASSWORD@HOST or realm://TOKEN@HOST")
	case code == ExitUsage || code == ExitNotFound || code == ExitInterrupted:
		return err
	case a.givenURL() == "":
		return explain(withCode(ExitUnavailable, err), `start a broker with "ferry serve", or name yours with --url or FERRY_URL`)
	}
	return explain(withCode(ExitUnavailable, err), "check that the broker is running at that address")
}

// An eventReporter tells the user of trouble that the connection rides out.
type eventReporter struct {
	*console
	shutOut chan error

	mu   sync.Mutex
	down bool
	last string
}

func (r *eventReporter) report(e messaging.Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case e.Kind == messaging.EventConnected && r.down:
		r.down, r.last = false, ""
		r.say("connected again")
	case e.Kind == messaging.EventUnblocked:
		r.last = ""
		r.say("the broker takes messages again")
	case e.Kind == messaging.EventConnectFailed && !r.down: // Open has the last word
	case e.Err != nil:
		if e.Kind == messaging.EventConnectFailed && errors.Is(e.Err, messaging.ErrUnauthorized) {
			select {
			case r.shutOut <- e.Err:
			default:
			}
		}
		r.down = r.down || e.Kind == messaging.EventDisconnected
		text := describe(e.Err)
		if e.Kind != messaging.EventWarning {
			text = fmt.Sprintf("%v: %s", e.Kind, text)
		}
		if text != r.last {
			r.last = text
			r.warnf("%s", text)
		}
	}
}
