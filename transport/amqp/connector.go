package amqp

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/internal/dial"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	"github.com/ferrymq/ferry/transport/driver"
)

func init() {
	transport.Register("amqp", newConnector)
	transport.Register("amqps", newConnector)
}

// hostPatience is the longest that one of several hosts may keep the others waiting.
const hostPatience = 5 * time.Second

type connector struct {
	settings
	opts     driver.Options
	token    string        // tells this connector's hold on a name from a rival's
	names    sync.Map      // the consumer names that its links hold or held when they ended
	attempts atomic.Uint32 // picks the next host
}

func newConnector(rawURL string, opts driver.Options) (driver.Connector, error) {
	s, err := parseURL(rawURL, opts)
	if err != nil {
		return nil, err
	}
	return &connector{settings: s, opts: opts, token: newID()}, nil
}

func (c *connector) Info() driver.Info {
	return driver.Info{System: "rabbitmq", Address: c.address(), ConnectTimeout: c.connectTimeout}
}

// Connect tries each host once, starting after the one that it tried last.
func (c *connector) Connect(ctx context.Context, listener driver.LinkListener) (driver.Link, error) {
	var failure error
	for range c.hosts {
		host := c.hosts[(c.attempts.Add(1)-1)%uint32(len(c.hosts))]
		l, err := c.connectTo(ctx, host, listener)
		if err == nil {
			return l, nil
		}
		if failure == nil {
			failure = err
		} else {
			failure = fmt.Errorf("%w; %w", failure, err)
		}
		if ctx.Err() != nil {
			break
		}
	}
	return nil, failure
}

func (c *connector) connectTo(ctx context.Context, host string, listener driver.LinkListener) (*link, error) {
	d, err := c.dialer(ctx, host)
	if err != nil {
		return nil, err
	}
	if len(c.hosts) > 1 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, min(hostPatience, c.connectTimeout/time.Duration(len(c.hosts))))
		defer cancel()
	}
	return newLink(ctx, c, d, listener)
}

// A dialer opens sockets to one host with one set of credentials.
type dialer struct {
	*connector
	host       string
	user       string
	tls        *tls.Config
	mechanisms []amqp091.Authentication // best first
}

// dialer asks for the credentials and reads the certificate files anew, so
// that both may be rotated.
func (c *connector) dialer(ctx context.Context, host string) (d *dialer, err error) {
	login := c.login
	if c.opts.Credentials != nil {
		if login, err = c.opts.Credentials(ctx); err != nil {
			return nil, fmt.Errorf("get credentials: %w", err)
		}
	}
	d = &dialer{connector: c, host: host, user: login.Username}
	if c.secure {
		if d.tls, err = c.tlsConfig(host); err != nil {
			return nil, fmt.Errorf("%w TLS settings: %w", messaging.ErrInvalid, err)
		}
	}
	hasCertificate := d.tls != nil && (len(d.tls.Certificates) > 0 || d.tls.GetClientCertificate != nil)
	onlyCertificate := hasCertificate && !c.loginGiven && c.opts.Credentials == nil
	if c.mechanism == "EXTERNAL" || c.mechanism == "" && onlyCertificate {
		d.mechanisms, d.user = append(d.mechanisms, &amqp091.ExternalAuth{}), ""
	}
	if c.mechanism != "EXTERNAL" {
		d.mechanisms = append(d.mechanisms, &amqp091.PlainAuth{Username: login.Username, Password: login.Password})
	}
	return d, nil
}

func (c *connector) tlsConfig(host string) (*tls.Config, error) {
	cfg := cmp.Or(c.opts.TLS.Clone(), &tls.Config{})
	name, _, _ := net.SplitHostPort(host)
	cfg.ServerName = cmp.Or(c.serverName, cfg.ServerName, name)
	if c.caFile != "" {
		pem, err := os.ReadFile(c.caFile)
		if err != nil {
			return nil, fmt.Errorf("cacertfile: %w", err)
		}
		if cfg.RootCAs = x509.NewCertPool(); !cfg.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("cacertfile %q holds no certificate in PEM form", c.caFile)
		}
	}
	if c.certFile != "" {
		pair, err := tls.LoadX509KeyPair(c.certFile, c.keyFile)
		if err != nil {
			return nil, fmt.Errorf("certfile and keyfile: %w", err)
		}
		cfg.Certificates, cfg.GetClientCertificate = []tls.Certificate{pair}, nil
	}
	return cfg, nil
}

// dial opens a socket and logs in. Its role follows the connection's name in
// the management UI.
func (d *dialer) dial(ctx context.Context, role socketRole) (*socket, error) {
	ctx, cancel := context.WithTimeout(ctx, d.connectTimeout)
	defer cancel()
	tcp, err := dial.TCP(ctx, d.host)
	if err != nil {
		return nil, err
	}
	s := &socket{wire: newWire(tcp, d.tls, role != roleRaw)}
	stop := context.AfterFunc(ctx, s.wire.drop)
	s.conn, err = amqp091.Open(s.wire, d.config(role))
	if !stop() {
		err = fmt.Errorf("no AMQP handshake; check that this is the broker's AMQP port: %w", ctx.Err())
	} else if err != nil {
		err = handshakeError(err, s.wire.failure())
	}
	if err != nil {
		s.drop()
		return nil, fmt.Errorf("%s: %w", d.host, err)
	}
	s.wire.expectHeartbeats(s.conn.Config.Heartbeat)
	return s, nil
}

func (d *dialer) config(role socketRole) amqp091.Config {
	properties := amqp091.NewConnectionProperties()
	properties["product"] = "Ferry on amqp091-go"
	properties.SetClientConnectionName(cmp.Or(d.opts.Name, "ferry") + string(role))
	cfg := amqp091.Config{
		Vhost:      d.vhost,
		ChannelMax: uint16(d.channelMax),
		FrameSize:  maxFrameSize,
		Heartbeat:  d.heartbeat,
		Properties: properties,
		Locale:     "en_US",
	}
	for _, m := range d.mechanisms {
		cfg.SASL = append(cfg.SASL, candidLogin{m, properties})
	}
	return cfg
}

// A candidLogin asks the broker to say so when it refuses a login. Otherwise
// it just hangs up, as one that is restarting does. The library overwrites
// the capabilities that it is given, and calls Response before it sends them.
type candidLogin struct {
	amqp091.Authentication
	properties amqp091.Table
}

func (l candidLogin) Response() string {
	if capabilities, ok := l.properties["capabilities"].(amqp091.Table); ok {
		capabilities["authentication_failure_close"] = true
	}
	return l.Authentication.Response()
}

// handshakeError tells a refusal, which another attempt would meet again, from
// a broker that is not ready. transport is what broke the socket, if anything.
func handshakeError(err, transport error) error {
	if e, ok := errors.AsType[*amqp091.Error](err); ok && e.Server {
		switch {
		case e.Code == amqp091.AccessRefused:
			return fmt.Errorf("%w: the broker refused the login; check the user and password, or the client certificate", messaging.ErrUnauthorized)
		case refused(err, amqp091.NotAllowed, "not found"):
			return fmt.Errorf("%w: %s; check the vhost in the URL", messaging.ErrNotFound, reasonOf(e))
		case refused(err, amqp091.NotAllowed, "refused for user") && !refused(err, amqp091.NotAllowed, "connection limit", "is down"):
			return fmt.Errorf("%w: %s; give the user permissions on the vhost", messaging.ErrUnauthorized, reasonOf(e))
		}
		return errors.New(reasonOf(e))
	}
	if errors.Is(err, amqp091.ErrSASL) {
		return fmt.Errorf("%w: the broker does not offer this auth_mechanism; external needs its rabbitmq_auth_mechanism_ssl plugin", messaging.ErrUnauthorized)
	}
	if _, ok := errors.AsType[*tls.CertificateVerificationError](transport); ok {
		return fmt.Errorf("%w: %w; trust the broker's authority with cacertfile or Config.TLS", messaging.ErrUnauthorized, transport)
	}
	if e, ok := errors.AsType[*net.OpError](transport); ok && e.Op == "remote error" {
		return fmt.Errorf("%w: %w; check the client certificate", messaging.ErrUnauthorized, transport)
	}
	if _, ok := errors.AsType[tls.RecordHeaderError](transport); ok {
		return fmt.Errorf("%w: this port does not speak TLS; use the TLS port, or amqp://", messaging.ErrInvalid)
	}
	return fmt.Errorf("the AMQP handshake broke off (is the broker up, on this port, and with TLS only for amqps://?): %w", cmp.Or(transport, err))
}
